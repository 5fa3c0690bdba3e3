"""The loss of given answers."""

from collections.abc import Iterator, Sequence

import torch

from tuning_sdk.datasets.examples import TokenSequence
from tuning_sdk.inference.batches import SharingBatch, StockBatch, left_padded
from tuning_sdk.inference.network import Network

_NO_LABEL = -100


@torch.inference_mode()
def summed_losses(network: Network, sequences: Sequence[TokenSequence]) -> list[float]:
    """Return each sequence's cross-entropy in nats, summed over its trained tokens."""
    losses = [0.0] * len(sequences)
    waiting = sorted(range(len(sequences)), key=lambda index: len(sequences[index].ids))
    while waiting:
        count = network.rows_that_fit(len(sequences[waiting[-1]].ids), 0) if network.caches_keys_only else 1
        members, waiting = waiting[-count:], waiting[:-count]
        for row, loss in _score(network, [sequences[index] for index in members]):
            losses[members[row]] += loss
    return losses


def _score(network: Network, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, float]]:
    inputs = [sequence.ids[:-1].tolist() for sequence in sequences]
    labels = left_padded([sequence.ids[1:].tolist() for sequence in sequences])
    labels[left_padded([sequence.trained[1:].tolist() for sequence in sequences]) == 0] = _NO_LABEL
    wanted = [len(sequence.ids) - max(int(sequence.trained.argmax()), 1) for sequence in sequences]
    if network.caches_keys_only and network.positions_are_fixed(labels.shape[1]):
        parts = SharingBatch(network, inputs).read(wanted)
    else:
        parts = iter([([0], labels.shape[1], StockBatch(network, inputs).read(wanted[0]))])
    for rows, stop, logits in parts:
        targets = labels[rows, stop - logits.shape[1] : stop].to(logits.device)
        for row, row_logits, row_targets in zip(rows, logits, targets, strict=True):
            size = network.tokens_per_pass
            for some_logits, some_targets in zip(row_logits.split(size), row_targets.split(size), strict=True):
                yield row, torch.nn.functional.cross_entropy(some_logits.float(), some_targets, reduction="sum").item()
