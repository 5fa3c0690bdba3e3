"""Linear layers with their adapters, as one autograd function for each set of layers that read the same input.

A function keeps its input and the adapters' narrow product. It keeps no dequantised weight and no gated product.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuning_sdk.training.torch.four_bit import dense_weight

Tensors = Sequence[Tensor | None]


class _Layer(NamedTuple):
    weight: Any
    bias: Any
    down: Any  # the adapter's A
    up: Any  # the adapter's B


def project(inputs: Tensor, *linears: Any) -> tuple[Tensor, ...]:
    """Apply each linear module to the rows of `inputs`. Either all of them have an adapter or none has."""
    return _Project.apply(linears, inputs, *_tensors(linears))


def project_gated(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor], linear: Any) -> Tensor:
    """Apply a linear module to `activation(gate) * up`."""
    return _ProjectGated.apply((linear,), activation, gate, up, *_tensors([linear]))


def _tensors(linears: Sequence[Any]) -> list[Tensor | None]:
    # Read at each call, since FSDP swaps a module's parameters.
    tensors = []
    for linear in linears:
        adapter = (linear.lora_A.weight, linear.lora_B.weight) if hasattr(linear, "lora_A") else (None, None)
        tensors += [linear.weight, linear.bias, *adapter]
    return tensors


def _layers(tensors: Tensors) -> list[_Layer]:
    return [_Layer(*tensors[start : start + 4]) for start in range(0, len(tensors), 4)]


def _joined(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, linears: Sequence[Any], inputs: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        outputs, narrow, kept = _forward(linears, _layers(tensors), inputs)
        ctx.linears = linears
        ctx.save_for_backward(inputs, narrow, kept, *tensors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, kept, *tensors = ctx.saved_tensors
        layers = _layers(tensors)
        weight_grads, narrow_grad = _weight_grads(ctx.linears, layers, inputs, narrow, kept, grads)
        input_grad = _input_grad(ctx.linears, layers, narrow_grad, kept, grads) if ctx.needs_input_grad[1] else None
        return None, input_grad, *weight_grads


class _ProjectGated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        linears: Sequence[Any],
        activation: Callable[[Tensor], Tensor],
        gate: Tensor,
        up: Tensor,
        *tensors: Tensor | None,
    ) -> Tensor:
        (output,), narrow, kept = _forward(linears, _layers(tensors), activation(gate).mul_(up))
        ctx.linears, ctx.activation = linears, activation
        ctx.save_for_backward(gate, up, narrow, kept, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, narrow, kept, *tensors = ctx.saved_tensors
        layers = _layers(tensors)
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            activated = ctx.activation(gate)
        weight_grads, narrow_grad = _weight_grads(ctx.linears, layers, activated * up, narrow, kept, grads)
        product_grad = _input_grad(ctx.linears, layers, narrow_grad, kept, grads)
        up_grad = product_grad * activated
        (gate_grad,) = torch.autograd.grad(activated, gate, product_grad.mul_(up))
        return None, None, gate_grad, up_grad, *weight_grads


def _forward(
    linears: Sequence[Any], layers: list[_Layer], inputs: Tensor
) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
    outputs = [
        torch.nn.functional.linear(inputs, dense_weight(linear, layer.weight), layer.bias)
        for linear, layer in zip(linears, layers, strict=True)
    ]
    if layers[0].down is None:
        return outputs, None, None
    first, kept = linears[0], None
    if first.lora_dropout and first.lora_A.training:
        inputs, kept = torch.native_dropout(inputs, first.lora_dropout, True)
    narrow = inputs @ _joined([layer.down for layer in layers]).T
    for output, layer, part in zip(outputs, layers, narrow.chunk(len(layers), 1), strict=True):
        output.addmm_(part, layer.up.T, alpha=first.lora_scale)
    return outputs, narrow, kept


def _weight_grads(
    linears: Sequence[Any],
    layers: list[_Layer],
    inputs: Tensor,
    narrow: Tensor | None,
    kept: Tensor | None,
    grads: Sequence[Tensor],
) -> tuple[list[Tensor | None], Tensor | None]:
    """Return the gradients of the layers' tensors, and that of the narrow product."""
    result: list[Tensor | None] = []
    if narrow is None:
        for layer, grad in zip(layers, grads, strict=True):
            result += [grad.T @ inputs, None if layer.bias is None else grad.sum(0), None, None]
        return result, None
    first = linears[0]
    narrow_grad = _joined([grad @ layer.up for layer, grad in zip(layers, grads, strict=True)], 1)
    narrow_grad.mul_(first.lora_scale if kept is None else first.lora_scale / (1 - first.lora_dropout))
    down_grads = (narrow_grad.T @ (inputs if kept is None else inputs * kept)).chunk(len(layers))
    parts = (narrow * first.lora_scale).chunk(len(layers), 1)
    for grad, down_grad, part in zip(grads, down_grads, parts, strict=True):
        result += [None, None, down_grad, grad.T @ part]
    return result, narrow_grad


def _input_grad(
    linears: Sequence[Any],
    layers: list[_Layer],
    narrow_grad: Tensor | None,
    kept: Tensor | None,
    grads: Sequence[Tensor],
) -> Tensor:
    total = grads[0] @ dense_weight(linears[0], layers[0].weight)
    for linear, layer, grad in zip(linears[1:], layers[1:], grads[1:], strict=True):
        total.addmm_(grad, dense_weight(linear, layer.weight))
    if narrow_grad is None:
        return total
    down = _joined([layer.down for layer in layers])
    return total.addmm_(narrow_grad, down) if kept is None else total.add_((narrow_grad @ down).mul_(kept))
