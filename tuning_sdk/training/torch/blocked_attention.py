"""Attention over a prefix tree from plain matmuls: each block of queries meets only the keys that it can see.

It beats torch's own kernel on a CPU, and runs on GPUs that are too old for FlexAttention. A block with many keys
computes its weights again in the backward pass, so memory grows only in step with the number of tokens.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuning_sdk.datasets.packing import Indices, PrefixTree

_KEY_ALIGNMENT = 32  # the CPU's softmax is half as fast on other lengths
_QUERY_ALIGNMENT = 16  # a CPU builds kernels for each shape of block, which takes time and memory


class Blocking(NamedTuple):
    tokens: int  # most queries in a block
    kept_keys: int  # a block with no more keys than this keeps its weights for the backward pass


CPU_BLOCKING = Blocking(128, 1024)
GPU_BLOCKING = Blocking(256, 0)


class _Block(NamedTuple):
    size: int
    key_runs: list[tuple[int, int]]  # the start and length of each
    first_masked: int  # every query sees the keys before this one
    bias: Tensor  # [queries, 1, keys from there on]
    keeps_weights: bool


class BlockedAttention:
    """Attends for the tokens at `queries`, which are in order; by default, for all."""

    def __init__(
        self, tree: PrefixTree, device: torch.device, blocking: Blocking, queries: Indices | None = None
    ) -> None:
        self._tree, self._device, self._blocking = tree, device, blocking
        self._queries = np.arange(len(tree)) if queries is None else queries
        self._blocks: dict[int | None, list[_Block]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Take and return [tokens, heads, width]."""
        if window is not None and window > self._tree.positions.max():
            window = None
        if window not in self._blocks:
            self._blocks[window] = [self._block(part[:, None], window, query.dtype) for part in self._query_blocks()]
        return _Attend.apply(query, key, value, self._blocks[window], scale, cap, torch.is_grad_enabled())

    def _query_blocks(self) -> list[Indices]:
        """Start a block where a long branch ends, since the next one has no use for its keys."""
        size, queries = self._blocking.tokens, self._queries
        unit = math.gcd(size, _QUERY_ALIGNMENT)
        drops = -np.diff(self._tree.positions[queries])
        cuts = [0]
        for cut in ((np.flatnonzero(drops >= size // 2) // unit + 1) * unit).tolist():
            if min(cut - cuts[-1], len(queries) - cut) >= size // 4:
                cuts.append(cut)
        starts = [
            part[0]
            for start, stop in pairwise([*cuts, len(queries)])
            for part in np.array_split(np.arange(start, stop, unit), -(-(stop - start) // size))
        ]
        return np.split(queries, starts[1:])

    def _block(self, queries: Indices, window: int | None, dtype: torch.dtype) -> _Block:
        tree = self._tree

        def visible(keys: Indices) -> Any:
            ancestors = (keys <= queries) & (queries < tree.subtree_end[keys])
            return (
                ancestors if window is None else ancestors & (tree.positions[queries] - window < tree.positions[keys])
            )

        used = tree.subtree_end[: queries[-1, 0] + 1 + _KEY_ALIGNMENT] > queries[0, 0]
        used[used] = visible(np.flatnonzero(used)).any(0)
        spare = np.flatnonzero(~used)
        nearest = np.argsort(np.abs(spare - queries[-1, 0]), kind="stable")
        used[spare[nearest[: -used.sum() % _KEY_ALIGNMENT]]] = True
        hidden = ~visible(np.flatnonzero(used))
        first_masked = int(hidden.any(0).argmax()) // _KEY_ALIGNMENT * _KEY_ALIGNMENT
        bias = np.where(hidden[:, None, first_masked:], np.float32(-np.inf), np.float32(0))
        edges = np.flatnonzero(np.diff(used, prepend=False, append=False)).reshape(-1, 2).tolist()
        return _Block(
            len(queries),
            [(start, stop - start) for start, stop in edges],
            first_masked,
            torch.from_numpy(bias).to(dtype).to(self._device),
            hidden.shape[1] <= self._blocking.kept_keys,
        )


class _Attend(torch.autograd.Function):
    """Within it, a block's rows are [key heads, queries x heads for each key head, width]."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[_Block],
        scale: float,
        cap: float | None,
        training: bool,
    ) -> Tensor:
        pairs, output = torch.stack([key.transpose(0, 1), value.transpose(0, 1)]), query.new_empty(query.shape)
        kept = []
        for block, queries, outputs in zip(blocks, *_cut(blocks, key.shape[1], query, output), strict=True):
            keys, values = _gather(pairs, block).unbind()
            weights, _ = _weights(queries.flatten(1, 2), keys, block, scale, cap)
            outputs.copy_(torch.bmm(weights, values).view_as(outputs))
            kept.append(weights if training and block.keeps_weights and not cap else None)
        ctx.blocks, ctx.scale, ctx.cap = blocks, scale, cap
        ctx.save_for_backward(query, pairs, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, pairs, *kept = ctx.saved_tensors
        query_grad, pairs_grad = query.new_empty(query.shape), torch.zeros_like(pairs, dtype=torch.float32)
        parts = _cut(ctx.blocks, pairs.shape[1], query, grad, query_grad)
        for block, weights, queries, grads, query_grads in zip(ctx.blocks, kept, *parts, strict=True):
            gathered, rows, rows_grad = _gather(pairs, block), queries.flatten(1, 2), grads.flatten(1, 2)
            keys, values = gathered.unbind()
            weights, squashed = _weights(rows, keys, block, ctx.scale, ctx.cap) if weights is None else (weights, None)
            scores_grad = torch._softmax_backward_data(torch.bmm(rows_grad, values.mT), weights, -1, weights.dtype)
            if squashed is not None:
                scores_grad = torch.ops.aten.tanh_backward(scores_grad, squashed)
            query_grads.copy_(torch.bmm(scores_grad, keys).view_as(query_grads))
            torch.bmm(scores_grad.mT, rows, out=keys)  # their gradients take their place
            torch.bmm(weights.mT, rows_grad, out=values)
            runs_grads = gathered.float().split_with_sizes([length for _, length in block.key_runs], 2)
            torch._foreach_add_([pairs_grad.narrow(2, *run) for run in block.key_runs], runs_grads)
        pairs_grad[0].mul_(ctx.scale)
        key_grad, value_grad = pairs_grad.transpose(1, 2).to(query.dtype, memory_format=torch.contiguous_format)
        return query_grad.mul_(ctx.scale), key_grad, value_grad, None, None, None, None


def _cut(blocks: list[_Block], key_heads: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    sizes = [block.size for block in blocks]
    return [tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).split_with_sizes(sizes, 1) for tensor in tensors]


def _gather(pairs: Tensor, block: _Block) -> Tensor:
    return torch.cat([pairs.narrow(2, *run) for run in block.key_runs], 2)


def _weights(
    rows: Tensor, keys: Tensor, block: _Block, scale: float, cap: float | None
) -> tuple[Tensor, Tensor | None]:
    """Return the attention weights and, under a soft cap, the scores' hyperbolic tangent."""
    key_heads, key_count, _ = keys.shape
    scores = rows.new_empty(key_heads, rows.shape[1], key_count)
    scores.baddbmm_(rows, keys.mT, beta=0, alpha=scale / (cap or 1))
    squashed = None
    if cap:
        squashed = scores.tanh_()
        scores = squashed * cap
    scores.view(key_heads, block.size, -1, key_count)[..., block.first_masked :].add_(block.bias)
    return scores.softmax(-1), squashed
