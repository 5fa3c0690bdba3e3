"""Attention over a prefix tree from plain matmuls: each block of queries meets only the keys that it can see.

It beats torch's own kernel on a CPU, and runs on GPUs that are too old for FlexAttention. Only queries, keys and
values are kept for the backward pass, so memory grows in step with the number of tokens.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuning_sdk.datasets.packing import Indices, PrefixTree

CPU_BLOCK_TOKENS = 64
GPU_BLOCK_TOKENS = 256
# Matmul kernels are built for each shape, so lengths are rounded up to a multiple of this.
ALIGNMENT = 16


class _Block(NamedTuple):
    queries: slice
    key_runs: list[slice]
    masked: slice  # of the block's keys, those that some query can't see
    bias: Tensor  # [queries, 1, masked keys]


class BlockedAttention:
    """Attends for the tokens at `queries`, which are in order; by default, for all."""

    def __init__(
        self, tree: PrefixTree, device: torch.device, block_tokens: int, queries: Indices | None = None
    ) -> None:
        self._tree, self._device, self._block_tokens = tree, device, block_tokens
        self._queries = np.arange(len(tree)) if queries is None else queries
        self._blocks: dict[int | None, list[_Block]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Take and return [tokens, heads, width]."""
        if window is not None and window > self._tree.positions.max():
            window = None
        if window not in self._blocks:
            starts = range(0, len(self._queries), self._block_tokens)
            self._blocks[window] = [self._block(start, window, query.dtype) for start in starts]
        return _Attend.apply(query, key, value, self._blocks[window], scale, cap)

    def _block(self, start: int, window: int | None, dtype: torch.dtype) -> _Block:
        tree, queries = self._tree, self._queries[start : start + self._block_tokens, None]

        def visible(keys: Indices) -> Any:
            ancestors = (keys <= queries) & (queries < tree.subtree_end[keys])
            return (
                ancestors if window is None else ancestors & (tree.positions[queries] - window < tree.positions[keys])
            )

        stop = min(-(-(int(queries[-1, 0]) + 1) // ALIGNMENT) * ALIGNMENT, len(tree))
        used = tree.subtree_end[:stop] > queries[0, 0]
        used[used] = visible(np.flatnonzero(used)).any(0)
        used[np.flatnonzero(~used)[::-1][: -used.sum() % ALIGNMENT]] = True
        hidden = ~visible(np.flatnonzero(used))
        columns = np.flatnonzero(hidden.any(0))
        first = int(columns[0]) // self._block_tokens * self._block_tokens if len(columns) else hidden.shape[1]
        bias = np.where(hidden[:, None, first:], np.float32(-np.inf), np.float32(0))
        edges = np.flatnonzero(np.diff(used, prepend=False, append=False)).reshape(-1, 2).tolist()
        return _Block(
            slice(start, start + len(queries)),
            [slice(*edge) for edge in edges],
            slice(first, None),
            torch.from_numpy(bias).to(dtype).to(self._device),
        )


class _Attend(torch.autograd.Function):
    """Within it, a block's queries are [key heads, tokens x heads for each key head, width]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float, cap: float | None
    ) -> Tensor:
        ctx.blocks, ctx.scale, ctx.cap = blocks, scale, cap
        pairs = torch.stack([key.transpose(0, 1), value.transpose(0, 1)])
        ctx.save_for_backward(query, pairs)
        output = query.new_empty(query.shape)
        queries, outputs = (_by_key_head(tensor, key.shape[1]) for tensor in (query, output))
        for block in blocks:
            keys, values = _gather(pairs, block)
            weights, _ = _weights(queries[:, block.queries].flatten(1, 2), keys, block, scale, cap)
            target = outputs[:, block.queries]
            target.copy_(torch.bmm(weights, values).view(target.shape))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        query, pairs = ctx.saved_tensors
        query_grad, pairs_grad = query.new_empty(query.shape), torch.zeros_like(pairs, dtype=torch.float32)
        queries, grads, query_grads = (_by_key_head(tensor, pairs.shape[1]) for tensor in (query, grad, query_grad))
        for block in ctx.blocks:
            gathered = _gather(pairs, block)
            keys, values = gathered
            rows, rows_grad = queries[:, block.queries].flatten(1, 2), grads[:, block.queries].flatten(1, 2)
            weights, squashed = _weights(rows, keys, block, ctx.scale, ctx.cap)
            scores_grad = torch._softmax_backward_data(torch.bmm(rows_grad, values.mT), weights, -1, weights.dtype)
            if squashed is not None:
                scores_grad = torch.ops.aten.tanh_backward(scores_grad, squashed)
            target = query_grads[:, block.queries]
            target.copy_(torch.bmm(scores_grad, keys).view(target.shape))
            gathered_grad = torch.empty_like(gathered)
            torch.bmm(scores_grad.mT, rows, out=gathered_grad[0])
            torch.bmm(weights.mT, rows_grad, out=gathered_grad[1])
            parts = gathered_grad.split([run.stop - run.start for run in block.key_runs], 2)
            for run, part in zip(block.key_runs, parts, strict=True):
                pairs_grad[:, :, run].add_(part)
        pairs_grad[0].mul_(ctx.scale)
        key_grad, value_grad = pairs_grad.transpose(1, 2).to(query.dtype, memory_format=torch.contiguous_format)
        return query_grad.mul_(ctx.scale), key_grad, value_grad, None, None, None


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1)


def _gather(pairs: Tensor, block: _Block) -> Tensor:
    return torch.cat([pairs[:, :, run] for run in block.key_runs], 2)


def _weights(
    rows: Tensor, keys: Tensor, block: _Block, scale: float, cap: float | None
) -> tuple[Tensor, Tensor | None]:
    """Return the attention weights and, under a soft cap, the scores' hyperbolic tangent."""
    scores = rows.new_empty(*rows.shape[:2], keys.shape[1])
    scores.baddbmm_(rows, keys.mT, beta=0, alpha=scale / (cap or 1))
    squashed = None
    if cap:
        squashed = scores.tanh_()
        scores = squashed * cap
    scores.unflatten(1, (len(block.bias), -1))[..., block.masked].add_(block.bias)
    return scores.softmax(-1), squashed
