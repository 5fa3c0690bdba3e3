"""Cross-entropy at answer positions, in chunks and with its gradient taken at once, so that no logits are kept."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuning_sdk.training.torch.matmuls import Linears


class Chunks(NamedTuple):
    logit_rows: int  # made by one matmul
    softmax_rows: int  # in float32 at a time
    most_logits: int  # made by one matmul, which a large vocabulary reaches in fewer rows


CPU_CHUNKS = Chunks(512, 8, 2**26)
GPU_CHUNKS = Chunks(1024, 256, 2**30)


def head_loss(
    hidden: Tensor, head: Linears, labels: Tensor, scale: float, transform: tuple[float, float | None], chunks: Chunks
) -> Tensor:
    """Return the summed loss of the rows of `hidden`. Its backward pass gives the gradient of `scale` times that."""
    return _HeadLoss.apply(
        hidden, head.modules[0].weight, head, labels, scale, transform, chunks, torch.is_grad_enabled()
    )


def logit_loss(logits: Tensor, labels: Tensor, scale: float, chunks: Chunks) -> Tensor:
    """Like `head_loss`, for a model that makes its own logits."""
    return _LogitLoss.apply(logits, labels, scale, chunks, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        head: Linears,
        labels: Tensor,
        scale: float,
        transform: tuple[float, float | None],
        chunks: Chunks,
        training: bool,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden) if training else None
        head_grad = torch.zeros_like(weight) if training and ctx.needs_input_grad[1] else None
        size = min(chunks.logit_rows, chunks.most_logits // len(weight))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = head.forward(hidden[rows])
            total += _cross_entropy(logits, labels[rows], logits if training else None, 1.0, transform, chunks)
            if hidden_grad is not None:
                hidden_grad[rows] = head.backward(logits, scale * transform[0])
            if head_grad is not None:
                head_grad.addmm_(logits.T, hidden[rows], alpha=scale * transform[0])
            del logits
        ctx.save_for_backward(hidden_grad, head_grad)
        return total

    @staticmethod
    def backward(ctx: Any, _one: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.saved_tensors, None, None, None, None, None, None


class _LogitLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, scale: float, chunks: Chunks, training: bool) -> Tensor:
        grad = torch.empty_like(logits) if training else None
        ctx.save_for_backward(grad)
        return _cross_entropy(logits, labels, grad, scale, (1.0, None), chunks)

    @staticmethod
    def backward(ctx: Any, _one: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.saved_tensors, None, None, None, None


def _cross_entropy(
    logits: Tensor,
    labels: Tensor,
    grad: Tensor | None,
    scale: float,
    transform: tuple[float, float | None],
    chunks: Chunks,
) -> Tensor:
    """Sum the loss, and write its gradient by `factor * logits` to `grad`, which may be `logits` itself."""
    factor, cap = transform
    total = logits.new_zeros((), dtype=torch.float32)
    buffers = logits.new_empty(2, min(len(logits), chunks.softmax_rows), logits.shape[1], dtype=torch.float32)
    for start in range(0, len(logits), chunks.softmax_rows):
        rows = slice(start, start + chunks.softmax_rows)
        targets = labels[rows, None]
        values, probabilities = buffers[:, : len(targets)]
        values.copy_(logits[rows])
        if factor != 1 or cap:
            values.mul_(factor / (cap or 1))
        if cap:
            values.tanh_().mul_(cap)
        torch.softmax(values, -1, out=probabilities)
        # Through the likeliest word, since the label's own probability may be too small for a float.
        log_sums = values.amax(-1, keepdim=True) - probabilities.amax(-1, keepdim=True).log()
        total += (log_sums - values.gather(1, targets)).sum()
        if grad is not None:
            probabilities.scatter_(1, targets, probabilities.gather(1, targets) - 1)
            if cap:
                probabilities.addcmul_(probabilities, values.square_(), value=-1 / cap**2)
            grad[rows] = probabilities if scale == 1 else probabilities.mul_(scale)
    return total
