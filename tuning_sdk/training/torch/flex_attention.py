"""Attention over a prefix tree by FlexAttention, on GPUs from Ampere on.

The kernel is compiled for any length. A window is a number in a tensor, so that all layers share the kernel too.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tuning_sdk.datasets.packing import PrefixTree

BLOCK_TOKENS = 128
# torch compiles apart for a single block, and takes a decoding kernel for less.
LEAST_TOKENS = 2 * BLOCK_TOKENS


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, fullgraph=True)


@cache
def _soft_cap(cap: float) -> Callable[..., Tensor]:
    return lambda score, _batch, _head, _query, _key: cap * torch.tanh(score / cap)


class FlexAttention:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Take and return [tokens, heads, width]."""
        if window not in self._masks:
            self._masks[window] = block_mask(self._tree, window, self._device)
        # The kernel's output has the strides of its query, so these are views both ways.
        inputs = [tensor.contiguous()[None].transpose(1, 2) for tensor in (query, key, value)]
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        output = _kernel()(
            *inputs,
            score_mod=_soft_cap(cap) if cap else None,
            block_mask=self._masks[window],
            scale=scale,
            enable_gqa=True,
        )
        return output.transpose(1, 2)[0]


def block_mask(tree: PrefixTree, window: int | None, device: torch.device) -> BlockMask:
    """Build the mask from each block's extremes, in time and memory that don't grow with the square of the tokens."""
    ends, positions = (array.reshape(-1, BLOCK_TOKENS) for array in (tree.subtree_end, tree.positions))
    reach = len(tree) if window is None else window
    starts = np.arange(len(ends)) * BLOCK_TOKENS
    # Rows are blocks of queries, and columns blocks of keys.
    some = (starts <= starts[:, None]) & (starts[:, None] < ends.max(1))
    some &= positions.min(1)[:, None] - positions.max(1) < reach
    whole = (starts < starts[:, None]) & (starts[:, None] + BLOCK_TOKENS <= ends.min(1))
    whole &= positions.max(1)[:, None] - positions.min(1) < reach

    def on_device(array: Any, *dynamic: int) -> Tensor:
        tensor = torch.from_numpy(array.astype(np.int32)).to(device)
        for axis in dynamic:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        return tensor

    def listed(blocks: Any) -> tuple[Tensor, Tensor]:
        blocks = np.ascontiguousarray(blocks)[None, None]
        return on_device(blocks.sum(-1), 2), on_device(np.argsort(~blocks, kind="stable"), 2, 3)

    subtree_end, position = on_device(tree.subtree_end, 0), on_device(tree.positions, 0)
    horizon = on_device(tree.positions - reach, 0)

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_end[key]) & (horizon[query] < position[key])

    partly = some & ~whole
    return BlockMask(
        (len(tree), len(tree)),
        *listed(partly),
        *listed(whole),
        *listed(partly.T),
        *listed(whole.T),
        (BLOCK_TOKENS, BLOCK_TOKENS),
        visible,
    )
