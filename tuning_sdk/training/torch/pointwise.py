"""RMS norm and rotary embedding, with fewer passes over memory than autograd makes and no float32 copy kept."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, *, plus_one: bool) -> Tensor:
    """Normalise the last axis. Gemma scales by `1 + weight`."""
    return _RmsNorm.apply(inputs, weight, epsilon, plus_one)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, plus_one: bool) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        factor = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.plus_one = plus_one
        ctx.save_for_backward(inputs, weight, factor)
        output = torch.mul(inputs, factor, out=inputs.new_empty(inputs.shape))
        return output.addcmul_(output, weight) if plus_one else output.mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        inputs, weight, factor = ctx.saved_tensors
        dtype = weight.dtype
        weight = weight + 1 if ctx.plus_one else weight
        # With a mean of zero, layer norm's fused kernel gives this gradient less its own mean along the row.
        # On a CPU it takes float32 statistics only beside a float32 weight, and on CUDA only a weight like the input.
        input_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad,
            inputs,
            weight.shape,
            torch.zeros_like(factor),
            factor,
            weight if weight.is_cuda else weight.float(),
            None,
            [True, ctx.needs_input_grad[1], False],
        )
        mean = (grad @ weight[:, None]).mul_(factor / len(weight))
        return input_grad.add_(mean), weight_grad.to(dtype) if ctx.needs_input_grad[1] else None, None, None


def rotation(cos: Tensor, sin: Tensor, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, int]:
    """Turn a model's tables into what `rotate` takes. Channels beyond the tables' own are left as they are."""
    cos, sin, half = cos[0, :, None].to(dtype), sin[0, :, None].to(dtype), cos.shape[-1] // 2
    rest = cos.new_zeros(len(cos), 1, width - 2 * half)
    return torch.cat([cos, rest + 1], -1), torch.cat([-sin[..., :half], sin[..., half:], rest], -1), half


def rotate(inputs: Tensor, cos: Tensor, signed_sin: Tensor, half: int) -> Tensor:
    """Apply the rotary embedding to [tokens, heads, width]."""
    return _Rotate.apply(inputs, cos, signed_sin, half)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cos: Tensor, signed_sin: Tensor, half: int) -> Tensor:
        ctx.tables = cos, signed_sin, half
        return _swapped(inputs, half).mul_(signed_sin).addcmul_(inputs, cos)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, signed_sin, half = ctx.tables
        return _swapped(grad, half).mul_(-signed_sin).addcmul_(grad, cos), None, None, None


def _swapped(inputs: Tensor, half: int) -> Tensor:
    first, second, rest = inputs.tensor_split([half, 2 * half], -1)
    return torch.cat([second, first, rest], -1)
