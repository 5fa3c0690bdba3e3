"""Loading weights. Training and prediction both load here, so that an adapter meets the model it was trained on."""

import logging
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from tuning_sdk.errors import ModelError, require_extra


def import_bitsandbytes() -> None:
    """On some CPUs its import downloads and runs a kernel from the Hub, if it can import `kernels`. Hide that."""
    require_extra("train", "QLoRA", "bitsandbytes")
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


def load_causal_lm(
    folder: Path,
    *,
    dtype: torch.dtype | str,
    device_map: Any = None,
    four_bit: bool = False,
    attention: str | None = None,
) -> Any:
    """Load safetensors weights with transformers' own code. `four_bit` stores linear layers as QLoRA does."""
    options: dict[str, Any] = {}
    if four_bit:
        import_bitsandbytes()
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Some releases of transformers pick SDPA for these models, which skips the cap without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        device_map=device_map,
        attn_implementation=attention or ("eager" if capped else None),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    return model
