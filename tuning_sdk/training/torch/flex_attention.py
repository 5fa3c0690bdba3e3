"""Attention over a prefix tree by FlexAttention, on GPUs from Ampere on.

The kernel is compiled for any length. A window is a number in a tensor, so that all layers share the kernel too.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tuning_sdk.datasets.examples import TokenSequence
from tuning_sdk.datasets.packing import PrefixTree
from tuning_sdk.training.torch.blocked_attention import GPU_BLOCKING, BlockedAttention
from tuning_sdk.training.torch.hooks import Attention, Heads

logger = logging.getLogger(__name__)

BLOCK_TOKENS = 128
# torch compiles apart for a single block, and takes a decoding kernel for less.
LEAST_TOKENS = 2 * BLOCK_TOKENS
_MOST_RELATIVE_ERROR = 0.05  # well above the rounding of bfloat16


class TreeMask(NamedTuple):
    """Only tensors, since torch would compile again for each new value of a Python number."""

    blocks: list[Tensor]  # as BlockMask takes them
    subtree_end: Tensor
    position: Tensor
    horizon: Tensor  # a query sees no key at this position or before


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float, cap: float | None) -> Any:
    subtree_end, position, horizon = mask.subtree_end, mask.position, mask.horizon

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_end[key]) & (horizon[query] < position[key])

    def capped(score: Tensor, _batch: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        assert cap
        return cap * torch.tanh(score / cap)

    lengths = (query.shape[2], key.shape[2])
    block_mask = BlockMask(lengths, *mask.blocks, (BLOCK_TOKENS, BLOCK_TOKENS), visible)  # type: ignore[call-arg, arg-type]
    return flex_attention(query, key, value, capped if cap else None, block_mask, scale, enable_gqa=True)


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(_attend, fullgraph=True)


class FlexAttention:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._masks: dict[int | None, TreeMask] = {}

    def __call__(self, rows: Tensor, heads: Heads) -> Tensor:
        if (window := heads.window) not in self._masks:
            self._masks[window] = tree_mask(self._tree, window, self._device)
        # The kernel's output has the strides of its query, so these are views both ways.
        inputs = [tensor.contiguous()[None].transpose(1, 2) for tensor in heads.split(rows)]
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        return _kernel()(*inputs, self._masks[window], heads.scale, heads.cap).transpose(1, 2).reshape(len(rows), -1)


def tree_mask(tree: PrefixTree, window: int | None, device: torch.device) -> TreeMask:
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
        tensor = torch.from_numpy(array.astype(np.int32, order="C")).to(device)
        for axis in dynamic:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        return tensor

    lists = []
    for blocks in (some & ~whole, whole, (some & ~whole).T, whole.T):
        blocks = blocks[None, None]
        lists += [on_device(blocks.sum(-1), 2), on_device(np.argsort(~blocks, kind="stable"), 2, 3)]
    return TreeMask(
        lists, *(on_device(array, 0) for array in (tree.subtree_end, tree.positions, tree.positions - reach))
    )


def works_for(decoder: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Compile the kernel for a model's heads, and check its output and gradients against plain matmuls.

    It needs Triton and a C compiler, and whether a head's width fits in shared memory depends on the GPU.
    """
    heads = Heads.of(decoder.layers[0].self_attn)._replace(window=None)
    rows = [np.r_[np.zeros(300), np.full(length, length)].astype(np.int32) for length in (50, 140)]
    tree = PrefixTree.of([TokenSequence(ids, ids > 0) for ids in rows]).padded(4 * BLOCK_TOKENS)
    inputs = torch.randn(len(tree), (heads.queries + 2 * heads.keys) * heads.width, device=device, dtype=dtype)

    def outcome(kernel: Attention) -> list[Tensor]:
        output, grad = torch.autograd.functional.vjp(
            partial(kernel, heads=heads), inputs, heads.split(inputs)[0].flatten(1).contiguous()
        )
        return [output, *heads.split(grad)]

    try:
        pairs = zip(
            outcome(FlexAttention(tree, device)), outcome(BlockedAttention(tree, device, GPU_BLOCKING)), strict=True
        )
        for ours, plain in pairs:
            if not (error := float((ours - plain).float().norm() / plain.float().norm())) < _MOST_RELATIVE_ERROR:
                raise ArithmeticError(f"its result is off by {error:.1%}")
    except Exception as failure:
        logger.warning("FlexAttention can't be used here, so attention will be slower: %.500s", failure)
        return False
    return True
