"""What a tuned model's folder says about how it was made."""

from pathlib import Path
from typing import Self

from pydantic import ConfigDict

from tuning_sdk.errors import ModelError
from tuning_sdk.model_files import ModelFiles
from tuning_sdk.request import Method
from tuning_sdk.validation import Frozen, plain_errors

FILE_NAME = "tuning.json"
FORMAT_VERSION = 1


class TunedModelInfo(Frozen):
    # A later release may add fields without a new format version.
    model_config = ConfigDict(extra="ignore")

    format_version: int = FORMAT_VERSION
    base_model: str
    base_revision: str | None = None
    method: Method
    dtype: str | None = None
    train_steps: int | None = None
    learning_rate: float | None = None

    def save(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, files: ModelFiles) -> Self | None:
        """Return `None` for a model that this SDK did not tune."""
        if (fields := files.read_json(FILE_NAME)) is None:
            return None
        if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
            raise ModelError(
                f"{files.reference} has format {version}, and this tuning_sdk reads up to {FORMAT_VERSION}. Upgrade it."
            )
        with plain_errors(cls, f"{FILE_NAME} of {files.reference}"):
            return cls.model_validate(fields)


def trained_in_four_bits(files: ModelFiles) -> bool:
    """Say whether this is a QLoRA adapter whose base model has to be quantized on loading."""
    info = TunedModelInfo.load(files)
    return bool(files.base and info and info.method == "qlora" and "quantization_config" not in files.config)
