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

    def backward(self, grad: Tensor, scale: float = 1.0) -> Tensor:
        """Return `scale` times the gradient of the inputs. In float16 it is scaled before it is rounded."""
        if arranged := self._arranged:
            total = torch.ops.mkldnn._linear_pointwise.default(grad, arranged.backward, None, "none", [], "")
            return total if scale == 1 else total.mul_(scale)
        total = grad.new_empty(len(grad), self.modules[0].in_features)
        for index, (module, part) in enumerate(zip(self.modules, grad.split(self.widths, 1), strict=True)):
            total.addmm_(part, _matrix(module), beta=min(index, 1), alpha=scale)
        return total

    def arrange(self) -> None:
        """Work from two arranged copies of the frozen weights, which are not read again."""
        weights, reorder = [module.weight for module in self.modules], torch.ops.mkldnn._reorder_linear_weight
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        bias = None if self.modules[0].bias is None else torch.cat([module.bias for module in self.modules])
        backward = reorder(weight.T.contiguous(), _TYPICAL_ROWS)  # first, so that there are never three copies
        self._arranged = _Arranged(reorder(weight, _TYPICAL_ROWS), backward, bias)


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
