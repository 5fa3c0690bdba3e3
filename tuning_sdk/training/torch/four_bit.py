"""QLoRA's frozen weights: bitsandbytes' NF4 with double quantisation, as transformers stores it for prediction.

Each weight becomes one float32 vector that holds all of its bytes. FSDP can shard that like any frozen parameter,
and copying it changes no bit, as copying a 16-bit NaN may.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_BLOCK = 64  # weights with one scale
_NESTED_BLOCK = 256  # scales with one scale of their own


class FourBit:
    """Packs and unpacks one weight."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        blocks = -(-shape.numel() // _BLOCK)
        # The weights, their scales, the scales' scales and the scales' mean.
        self._part_bytes = [-(-shape.numel() // 2), blocks, 4 * -(-blocks // _NESTED_BLOCK), 4]
        self._part_words = [-(-size // 16) * 4 for size in self._part_bytes]
        self.words = sum(self._part_words)

    def _parts(self, packed: Tensor) -> list[Tensor]:
        parts = zip(packed.detach().split(self._part_words), self._part_bytes, strict=True)
        return [part.view(torch.uint8)[:size] for part, size in parts]

    def pack(self, weight: Tensor) -> Tensor:
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(weight, blocksize=_BLOCK, compress_statistics=True, quant_type="nf4")
        packed = torch.zeros(self.words, dtype=torch.float32, device=weight.device)
        values = (codes, state.absmax, state.state2.absmax, state.offset)
        for part, value in zip(self._parts(packed), values, strict=True):
            part.copy_(value.reshape(-1).view(torch.uint8))
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        codes, scales, nested_scales, mean = self._parts(packed)
        nested = QuantState(
            nested_scales.view(torch.float32),
            code=_scale_codes(packed.device),
            blocksize=_NESTED_BLOCK,
            dtype=torch.float32,
        )
        state = QuantState(
            scales,
            self.shape,
            blocksize=_BLOCK,
            quant_type="nf4",
            dtype=self.dtype,
            offset=mean.view(torch.float32),
            state2=nested,
        )
        return dequantize_4bit(codes.view(-1, 1), state)


@cache
def _scale_codes(device: torch.device) -> Tensor:
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map().to(device)


def quantized_modules(layers: nn.Module) -> list[Any]:
    """Return the modules that transformers would quantise: plain linear ones, and not their subclasses."""
    return [
        module
        for name, module in layers.named_modules()
        if type(module) in (nn.Linear, Conv1D) and ".lora_" not in name
    ]


def quantize(linear: Any, weight: Tensor, codec: type[FourBit] = FourBit) -> Tensor:
    """Make `linear` a four-bit module, and return what its `weight` is to be."""
    matrix = weight.T.contiguous() if isinstance(linear, Conv1D) else weight
    linear.four_bit = codec(matrix.shape, matrix.dtype)
    linear.forward = partial(_forward, linear)
    return linear.four_bit.pack(matrix)


def _forward(linear: Any, inputs: Tensor) -> Tensor:
    output = _Multiply.apply(linear.four_bit, inputs.to(linear.four_bit.dtype), linear.weight)
    return (output if linear.bias is None else output + linear.bias).to(inputs.dtype)


class _Multiply(torch.autograd.Function):
    """Unpacks the weight again in the backward pass, where autograd would keep it."""

    @staticmethod
    def forward(ctx: Any, four_bit: FourBit, inputs: Tensor, packed: Tensor) -> Tensor:
        ctx.four_bit = four_bit
        ctx.save_for_backward(packed)
        return inputs @ four_bit.unpack(packed).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, grad @ ctx.four_bit.unpack(*ctx.saved_tensors), None
