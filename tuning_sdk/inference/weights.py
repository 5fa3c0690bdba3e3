"""Opening a base, full-tuned or adapted model for use on this machine."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from tuning_sdk.errors import ModelError
from tuning_sdk.model_files import ModelFiles
from tuning_sdk.model_info import TunedModelInfo
from tuning_sdk.model_loading import load_causal_lm


def stored_dtype(files: ModelFiles) -> torch.dtype:
    configs = (files.config, files.config.get("text_config") or {})
    names = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
    return getattr(torch, next(filter(None, names), "float32"))


def trained_in_four_bits(files: ModelFiles) -> bool:
    """Say whether this is a QLoRA adapter whose base model has to be quantized on loading."""
    info = TunedModelInfo.load(files)
    return bool(files.base and info and info.method == "qlora" and "quantization_config" not in files.config)


def load_model(
    files: ModelFiles, *, dtype: torch.dtype | None = None, four_bit: bool = False, on_cpu: bool = False
) -> Any:
    """Return the stock transformers model, inside a `PeftModel` if the files are an adapter."""
    base = files.base or files
    if not base.has_weights():
        raise ModelError(f"{base.reference} has no safetensors weights. A config is enough to plan, but not to run.")
    on_gpu = torch.cuda.is_available() and not on_cpu
    dtype = dtype or stored_dtype(files)
    folder = base.folder()
    with _loading(files):
        model = load_causal_lm(folder, dtype=dtype, device_map="auto" if on_gpu else "cpu", four_bit=four_bit)
        if files.base:
            model = _with_adapter(model, files)
    return model.eval().requires_grad_(False)


def _with_adapter(model: Any, files: ModelFiles) -> Any:
    import peft

    if files.find("adapter_model.safetensors") is None:
        raise ModelError(f"{files.reference} has no adapter_model.safetensors.")
    with warnings.catch_warnings():
        # peft only warns, and then answers as the base model does.
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        adapted = peft.PeftModel.from_pretrained(model, files.folder())
    if adapted.active_peft_config.is_prompt_learning:
        raise ModelError(f"{files.reference} is a prompt-tuning adapter. Only adapters of weights, like LoRA, can run.")
    return adapted


@contextmanager
def quiet_progress() -> Iterator[None]:
    """Hide the progress bars that transformers prints whenever it reads or writes weights."""
    was_shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            transformers.logging.enable_progress_bar()


@contextmanager
def _loading(files: ModelFiles) -> Iterator[None]:
    try:
        with quiet_progress():
            yield
    except ModelError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError, UserWarning) as error:
        raise ModelError(f"Can't load the weights of {files.reference}: {error!s:.400}") from error
