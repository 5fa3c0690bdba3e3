"""What vLLM can run on each device, and the flags that ask for it. Checked against the source of vLLM 0.36."""

from tuning_sdk.accelerators import Machine
from tuning_sdk.architectures import ModelShape
from tuning_sdk.architectures.quantization import Quantization

# The formats that vLLM makes from 16-bit weights as it loads them. AWQ and GPTQ need a calibrated checkpoint.
ON_LOAD = {"fp8": Quantization("fp8", 8, None, 0), "mxfp4": Quantization("mxfp4", 4, 32, 1)}
FLAG_OF = {"fp8": "fp8_per_tensor", "mxfp4": "mxfp4"}
_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3_text", "gemma4_text", "glm4")


def runs_dtype(machine: Machine, shape: ModelShape, dtype: str) -> bool:
    if dtype == "float16":
        return machine.accelerator_type == "GPU" and shape.text_type not in _OVERFLOW_IN_FLOAT16
    return machine.bf16 if dtype == "bfloat16" else machine.accelerator_type == "GPU"


def runs_quantization(machine: Machine, method: str, *, on_load: bool) -> bool:
    if machine.accelerator_type == "TPU":
        return method == "fp8" and machine.fp8 and not on_load
    if method == "fp8":
        return machine.fp8
    # The other kernels need Ampere or later, which is also where bfloat16 begins.
    return method in ("awq", "gptq", "bitsandbytes") or machine.bf16


def model_flags(
    shape: ModelShape, *, tensor_parallel: int, dtype: str, quantization: str | None, max_context_length: int | None
) -> list[str]:
    """Return the flags that say how to load a model. vLLM finds a checkpoint's own quantization by itself."""
    flags = [f"--tensor-parallel-size={tensor_parallel}", f"--dtype={dtype}"]
    if max_context_length:
        flags.append(f"--max-model-len={max_context_length}")
    if quantization in FLAG_OF and shape.quantization is None:
        flags.append(f"--quantization={FLAG_OF[quantization]}")
    if shape.tower_parameters:
        flags.append("--language-model-only")
    return flags
