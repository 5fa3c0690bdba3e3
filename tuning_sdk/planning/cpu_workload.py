"""What a job's own steps ask of a CPU, where memory is that of the largest real step and of the kernels it builds."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING

from tuning_sdk.architectures import ModelShape
from tuning_sdk.planning.workload import Workload

if TYPE_CHECKING:
    from tuning_sdk.datasets.examples import Examples

_SHORT_JOB_STEPS = 256
_HEAVIEST_STEPS = 4
_PASS_TOKENS = 768
_ALIGNMENT = 16  # the trainer pads a pass to a multiple of this
_MANY_SHAPES = 24


@lru_cache(maxsize=64)
def on_cpu(
    workload: Workload,
    shape: ModelShape,
    examples: "Examples",
    evaluation: "Examples | None",
    batch_size: int,
    shuffle: bool,
    seed: int,
    steps: int,
) -> Workload:
    """Narrow the extremes to those of the steps that the job takes, and count its passes of distinct shapes."""
    from tuning_sdk.datasets import order, packing

    sizes, passes, extremes = examples.example_tokens, math.inf, {}
    if steps <= _SHORT_JOB_STEPS:
        taken = [
            order.step_examples(len(examples), step, batch_size=batch_size, seed=seed, shuffle=shuffle)
            for step in range(1, steps + 1)
        ]
        heaviest = sorted(taken, key=lambda indices: sizes[indices].sum())[-_HEAVIEST_STEPS:]
        sequences = [[sequence for index in indices for sequence in examples[index]] for indices in heaviest]
        passes = sum(min(len(indices), 1 + int(sizes[indices].sum()) // _PASS_TOKENS) for indices in taken)
        extremes = {
            "longest": min(workload.longest, max(int(sizes[indices].max()) for indices in taken)),
            "most_tokens": max(map(packing.computed_tokens, sequences)),
            "most_padded_tokens": max(map(packing.padded_tokens, sequences)),
        }
    passes = min(passes, _shapes(examples, shape, batch_size, shuffle))
    if evaluation is not None:  # each evaluation repeats the passes of the first
        once = math.ceil(len(evaluation) / batch_size) + evaluation.total_tokens // _PASS_TOKENS
        passes += min(once, _shapes(evaluation, shape, batch_size, False))
    return workload.model_copy(update=extremes | {"passes": None if passes == math.inf else int(passes)})


@lru_cache(maxsize=64)
def _shapes(examples: "Examples", shape: ModelShape, batch_size: int, shuffle: bool) -> float:
    """Count the shapes of pass that the data gives. Only rows of very even length give few; the rest give infinity."""
    import numpy as np

    from tuning_sdk.datasets import order, packing

    lengths, is_tree = len(np.unique(examples.sequence_lengths)), shape.family.fast_path
    if lengths >= _MANY_SHAPES or any(layer.routed for layer, _ in shape.distinct_layers):  # an expert's rows vary
        return math.inf
    seen = set()
    for step in range(1, min(4 * order.steps_per_epoch(len(examples), batch_size), _SHORT_JOB_STEPS) + 1):
        indices = order.step_examples(len(examples), step, batch_size=batch_size, seed=0, shuffle=shuffle)
        sequences = [sequence for index in indices for sequence in examples[index]]
        for part in packing.micro_batches(sequences, _PASS_TOKENS, share_prefixes=is_tree):
            size = math.ceil(packing.computed_tokens(part) / _ALIGNMENT) if is_tree else packing.padded_tokens(part)
            seen.add((size, packing.label_count(part)))
        if len(seen) >= _MANY_SHAPES:
            return math.inf
    # A long sequence has many blocks of attention, each with its own number of keys.
    return max(len(seen), min(lengths, len(examples) // batch_size)) + examples.longest // 1024
