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
        with plain_errors(cls, f"{FILE_NAME} of {files.reference}"):
            info = cls.model_validate(fields)
        if info.format_version > FORMAT_VERSION:
            raise ModelError(
                f"{files.reference} has format {info.format_version}, and this tuning_sdk reads up to "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        return info
