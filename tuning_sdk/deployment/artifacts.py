"""The folder that a server loads: whole weights, with the prompt format and the stop tokens as they were trained."""

from pathlib import Path

from tuning_sdk.errors import ModelError, require_extra
from tuning_sdk.model_files import ModelFiles
from tuning_sdk.planning.serving_report import ServingDtype

_LINKED_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json", "*processor_config.json")


def check_servable(files: ModelFiles) -> None:
    base = files.base or files
    if not base.has_weights():
        raise ModelError(f"{base.reference} has no safetensors weights. It can be sized for, but not deployed.")
    if files.base:
        require_extra("train", "Merging an adapter to deploy it", "torch", "transformers", "peft")


def write_servable(files: ModelFiles, folder: Path, dtype: ServingDtype | None) -> str | None:
    """Fill `folder`. Returns the type that the server must use, or `None` if it may choose.

    An adapter is merged, so that no request can reach the base model whichever `model` it names.
    """
    if files.base:
        from tuning_sdk.inference.export import export_model

        return export_model(files, folder, merged=True, dtype=dtype).dtype
    from tuning_sdk.datasets import ChatFormat

    chat_format, source = ChatFormat.load(files), files.folder()
    folder.mkdir(parents=True)
    chat_format.save(folder)
    for file in (file for pattern in _LINKED_FILES for file in source.glob(pattern)):
        (folder / file.name).symlink_to(file.resolve())
    return dtype
