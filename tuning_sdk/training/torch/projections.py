"""Linear layers with their adapters, as one autograd function for each set of layers that read the same input.

A function keeps its input and the adapters' narrow product. It keeps no dequantised weight and no gated product.
An adapter's gradient goes straight into its float32 `total_grad`: autograd's own bookkeeping for hundreds of small
tensors would cost more than computing them.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tuning_sdk.training.torch.matmuls import backward_product, forward_product

_Narrow = tuple[Tensor | None, Tensor | None]  # the adapters' narrow product, and the inputs that dropout kept


class Projection:
    """Applies each of some linear modules to the same rows. Either all of them have an adapter or none has."""

    def __init__(self, *linears: Any) -> None:
        self._linears = linears

    def __call__(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return _Project.apply(self, inputs, *self._trained())

    def gated(self, gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply the one module to `activation(gate) * up`."""
        return _ProjectGated.apply(self, activation, gate, up, *self._trained())

    @cached_property
    def _adapters(self) -> tuple[list[Any], list[Any]] | None:
        """The adapters' A and B. Unlike the base weights, which FSDP swaps, they stay once they are placed."""
        if not hasattr(self._linears[0], "lora_A"):
            return None
        return [linear.lora_A.weight for linear in self._linears], [linear.lora_B.weight for linear in self._linears]

    def _trained(self) -> list[Tensor | None]:
        """Return the tensors that autograd is told of. One of an adapter's is enough to have `backward` called."""
        if self._adapters:
            return self._adapters[0][:1]
        return [tensor for linear in self._linears for tensor in (linear.weight, linear.bias)]

    def forward(self, inputs: Tensor) -> tuple[list[Tensor], _Narrow]:
        outputs = [forward_product(linear, inputs) for linear in self._linears]
        if not self._adapters:
            return outputs, (None, None)
        (downs, ups), first, kept = self._adapters, self._linears[0], None
        if first.lora_dropout and first.lora_A.training:
            inputs, kept = torch.native_dropout(inputs, first.lora_dropout, True)
        narrow = torch.mm(inputs, _joined(downs).T)
        for output, up, part in zip(outputs, ups, narrow.chunk(len(ups), 1), strict=True):
            output.addmm_(part, up.T, alpha=first.lora_scale)
        return outputs, (narrow, kept)

    def weight_grads(
        self, inputs: Tensor, saved: _Narrow, grads: Sequence[Tensor]
    ) -> tuple[list[Tensor | None], Tensor | None]:
        """Return the gradients of what `_trained` gave, and that of the narrow product."""
        narrow, kept = saved
        if not self._adapters or narrow is None:
            result: list[Tensor | None] = []
            for linear, grad in zip(self._linears, grads, strict=True):
                result += [torch.mm(grad.T, inputs), None if linear.bias is None else grad.sum(0)]
            return result, None
        (downs, ups), first = self._adapters, self._linears[0]
        narrow_grad = _joined([torch.mm(grad, up) for up, grad in zip(ups, grads, strict=True)], 1)
        if kept is not None:
            inputs = inputs * kept
            narrow_grad /= 1 - first.lora_dropout
        unscaled = [
            *torch.mm(narrow_grad.T, inputs).chunk(len(downs)),
            *(torch.mm(part.T, grad).T for grad, part in zip(grads, narrow.chunk(len(ups), 1), strict=True)),
        ]
        torch._foreach_add_([weight.total_grad for weight in (*downs, *ups)], unscaled, alpha=first.lora_scale)
        return [None], narrow_grad

    def input_grad(self, narrow_grad: Tensor | None, kept: Tensor | None, grads: Sequence[Tensor]) -> Tensor:
        total = None
        for linear, grad in zip(self._linears, grads, strict=True):
            total = backward_product(linear, grad, total)
        assert total is not None
        if not self._adapters or narrow_grad is None:
            return total
        down, scale = _joined(self._adapters[0]), self._linears[0].lora_scale
        if kept is None:
            return total.addmm_(narrow_grad, down, alpha=scale)
        return total.add_(torch.mm(narrow_grad, down).mul_(kept), alpha=scale)


def _joined(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, inputs: Tensor, *_trained: Tensor | None) -> tuple[Tensor, ...]:
        outputs, saved = projection.forward(inputs)
        ctx.projection = projection
        ctx.save_for_backward(inputs, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, kept = ctx.saved_tensors
        weight_grads, narrow_grad = ctx.projection.weight_grads(inputs, (narrow, kept), grads)
        input_grad = ctx.projection.input_grad(narrow_grad, kept, grads) if ctx.needs_input_grad[1] else None
        return None, input_grad, *weight_grads


class _ProjectGated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projection: Projection,
        activation: Callable[[Tensor], Tensor],
        gate: Tensor,
        up: Tensor,
        *_trained: Tensor | None,
    ) -> Tensor:
        (output,), saved = projection.forward(activation(gate).mul_(up))
        ctx.projection, ctx.activation = projection, activation
        ctx.save_for_backward(gate, up, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, narrow, kept = ctx.saved_tensors
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            activated = ctx.activation(gate)
        weight_grads, narrow_grad = ctx.projection.weight_grads(activated * up, (narrow, kept), grads)
        product_grad = ctx.projection.input_grad(narrow_grad, kept, grads)
        up_grad = product_grad * activated
        (gate_grad,) = torch.autograd.grad(activated, gate, product_grad.mul_(up))
        return None, None, gate_grad, up_grad, *weight_grads
