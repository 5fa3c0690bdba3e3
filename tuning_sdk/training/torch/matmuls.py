"""Products with linear modules' own weights, which may be plain, in four bits, or laid out for a CPU's kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# oneDNN rearranges a plain weight at each use, which takes a tenth of a matmul on a few hundred rows. Doing so ahead
# takes a copy for each direction, so it is for models whose layers weigh less than the runtime around them.
MOST_ARRANGED_BYTES = 2**28
_TYPICAL_ROWS = 256


class _Arranged(NamedTuple):
    forward: Tensor
    backward: Tensor
    bias: Tensor | None


class Linears:
    """Linear modules that read the same rows, as one whose outputs lie side by side."""

    def __init__(self, *modules: Any) -> None:
        self.modules = modules
        self.widths = [module.out_features for module in modules]
        self._arranged: _Arranged | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if arranged := self._arranged:
            return torch.ops.mkldnn._linear_pointwise.default(inputs, arranged.forward, arranged.bias, "none", [], "")
        output = inputs.new_empty(len(inputs), sum(self.widths))
        for module, part in zip(self.modules, output.split(self.widths, 1), strict=True):
            if module.bias is None:
                torch.mm(inputs, _matrix(module).T, out=part)
            else:
                torch.addmm(module.bias, inputs, _matrix(module).T, out=part)
        return output

    def backward(self, grad: Tensor) -> Tensor:
        """Return the gradient of the inputs."""
        if arranged := self._arranged:
            return torch.ops.mkldnn._linear_pointwise.default(grad, arranged.backward, None, "none", [], "")
        first, *others = grad.split(self.widths, 1)
        total = torch.mm(first, _matrix(self.modules[0]))
        for module, part in zip(self.modules[1:], others, strict=True):
            total.addmm_(part, _matrix(module))
        return total

    def arrange(self) -> None:
        """Work from two arranged copies of the frozen weights, which are not read again."""
        weight, reorder = torch.cat([module.weight for module in self.modules]), torch.ops.mkldnn._reorder_linear_weight
        bias = None if self.modules[0].bias is None else torch.cat([module.bias for module in self.modules])
        self._arranged = _Arranged(reorder(weight, _TYPICAL_ROWS), reorder(weight.T.contiguous(), _TYPICAL_ROWS), bias)


def _matrix(linear: Any) -> Tensor:
    four_bit = vars(linear).get("four_bit")
    return linear.weight if four_bit is None else four_bit.unpack(linear.weight)


def worth_arranging(*sets: Linears) -> bool:
    weights = [module.weight for linears in sets for module in linears.modules]
    dtype = weights[0].dtype
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    has_kernels = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return has_kernels and sum(weight.nbytes for weight in weights) <= MOST_ARRANGED_BYTES
