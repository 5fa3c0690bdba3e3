"""Products with a linear module's own weight, which may be plain, in four bits, or laid out for a CPU's kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# oneDNN rearranges a plain weight at each use, which takes a tenth of a matmul on a few hundred rows. Doing so ahead
# takes a copy for each direction, so it is for models whose layers weigh less than the runtime around them.
MOST_ARRANGED_BYTES = 2**28
_TYPICAL_ROWS = 256


class _Arranged(NamedTuple):
    forward: Tensor
    backward: Tensor


def forward_product(linear: Any, inputs: Tensor) -> Tensor:
    if arranged := vars(linear).get("arranged"):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, arranged.forward, linear.bias, "none", [], "")
    return nn.functional.linear(inputs, _matrix(linear), linear.bias)


def backward_product(linear: Any, grad: Tensor, total: Tensor | None) -> Tensor:
    """Return the gradient of the inputs, plus `total`, which may be overwritten."""
    if arranged := vars(linear).get("arranged"):
        if total is None:
            return torch.ops.mkldnn._linear_pointwise.default(grad, arranged.backward, None, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(grad, total, arranged.backward, None, "add")
    return torch.mm(grad, _matrix(linear)) if total is None else total.addmm_(grad, _matrix(linear))


def _matrix(linear: Any) -> Tensor:
    four_bit = vars(linear).get("four_bit")
    return linear.weight if four_bit is None else four_bit.unpack(linear.weight)


def worth_arranging(linears: list[Any]) -> bool:
    dtype = linears[0].weight.dtype
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    has_kernels = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return has_kernels and sum(linear.weight.nbytes for linear in linears) <= MOST_ARRANGED_BYTES


def arrange(linear: Any) -> Tensor:
    """Replace a frozen weight on a CPU with its two arranged copies, and return it."""
    weight, linear.weight = linear.weight.detach(), None
    reorder = torch.ops.mkldnn._reorder_linear_weight
    linear.arranged = _Arranged(reorder(weight, _TYPICAL_ROWS), reorder(weight.T.contiguous(), _TYPICAL_ROWS))
    return weight
