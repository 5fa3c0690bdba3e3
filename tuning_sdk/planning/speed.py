"""How long a step and a start take: arithmetic, memory traffic, Python's overhead and communication."""

import math
from functools import lru_cache
from typing import NamedTuple

from tuning_sdk.architectures import NF4, ModelShape
from tuning_sdk.pipeline.parameters import Dtype, Engine
from tuning_sdk.planning.job import Devices, Job
from tuning_sdk.planning.tpu_memory import row_tokens, shares_prefixes

# The share of the data sheet's rate that large matrix products reach. The A100's reproduces the published runs'
# speeds. Newer GPUs publish lower utilisation, and a TPU's figure is the low end of MaxText's.
_MATMUL_SHARE = {"A100 40GB": 0.68, "A100 80GB": 0.68, "GPU": 0.58, "TPU": 0.45, "": 1.0}
_BYTES_MOVED_PER_ACTIVATION = {"torch": 24, "jax": 8}  # XLA fuses elementwise work
_SECONDS_PER_LAYER = 1.5e-3  # of Python, to launch a layer's forward and backward kernels
_CPU_SECONDS_PER_LAYER = 5e-3  # longer, since each matmul leaves the caches cold; more cores don't shorten it
_LINK_SHARE = 0.7
_UNHIDDEN_SHARE = 0.15  # of the shorter of computing and gathering, which overlap

_INSTALL_SECONDS = 240.0  # pulling the image and installing into it; unmeasured
_COMPILE_SECONDS = {"torch": 60.0, "jax": 120.0}
_LOCAL_START_SECONDS = {"torch": 9.0, "jax": 40.0}
_TRANSFER_BYTES_PER_SECOND = 250e6
_LOAD_BYTES_PER_SECOND = 1e9


class StepClock:
    """The time of one job's steps on one kind of device, for any layout."""

    def __init__(self, job: Job, devices: Devices, engine: Engine, dtype: Dtype) -> None:
        self.work, self.devices, self.engine = job.workload, devices, engine
        self.depth, self.fast_path = len(job.shape.layers), job.shape.family.fast_path
        self.width = 4 if dtype == "float32" else 2
        self.trained, self.full = job.trainable_parameters, job.method == "full"
        layers, head, attention, activations, self.weights, dequantized = _per_token(job, self.width)
        rate = devices.flops * _MATMUL_SHARE.get(devices.chip, _MATMUL_SHARE[devices.kind])
        if dtype == "float32" and devices.kind:
            rate /= 8
        elif not devices.kind and devices.bf16 != (dtype == "bfloat16"):
            rate /= 3
        passes = 3 if self.full else 2
        moved = activations * _BYTES_MOVED_PER_ACTIVATION[engine] / devices.memory_rate
        self.forward = (layers + attention) / rate + moved / 4
        adapters = 0 if self.full else 6 * self.trained
        self.per_token = (passes * layers + 3.5 * attention + adapters) / rate + moved * 3 / 4
        self.per_label = passes * head / rate + 20 * job.shape.vocab_size / devices.memory_rate
        self.per_pass = (self.weights + 2 * dequantized) / devices.memory_rate
        self.link = _LINK_SHARE * (devices.network_rate if devices.hosts > 1 else devices.link_rate)

    def seconds(self, count: int, sharded: bool, budget: int, recomputed: int) -> float:
        """Return the mean time of a step on `count` devices, with micro-batches of `budget` tokens."""
        again = min(recomputed / self.depth, 1)
        rounds, tokens = self._device_load(count, budget)
        labels = self.work.label_tokens / min(count, self.work.sequences)
        busy = tokens * (self.per_token + again * self.forward) + labels * self.per_label
        busy += rounds * (2 + again) * self.per_pass
        per_layer = _SECONDS_PER_LAYER if self.devices.kind else _CPU_SECONDS_PER_LAYER
        launch = 0 if self.engine == "jax" else rounds * self.depth * per_layer * (1 + again / 2)
        busy = max(busy, launch) if self.devices.kind else busy + launch
        others = (count - 1) / count
        scattered = sharded and self.full
        if sharded:
            moving = rounds * others * (2 * self.weights + scattered * 4 * self.trained) / self.link
            busy = max(busy, moving) + _UNHIDDEN_SHARE * min(busy, moving)
        update = 40 * self.trained / (count if scattered else 1) / self.devices.memory_rate
        return busy + update + (0 if scattered else others * 8 * self.trained / self.link)

    def _device_load(self, count: int, budget: int) -> tuple[float, float]:
        """Return the forward passes and the tokens of the busiest device in a step."""
        work = self.work
        if self.engine == "jax":
            budget = row_tokens(max(budget, work.longest))
        shares = self.fast_path and (self.engine == "torch" or shares_prefixes(budget))
        prefix = min(work.shared_prefix, work.computed_tokens) if shares else 0
        own = max((work.computed_tokens if shares else work.tokens) - prefix, 1) / work.sequences
        on_device = work.sequences / count if work.spread else math.ceil(work.sequences / count)
        if self.engine == "jax":  # a round costs its whole row, so a step that just overflows one is dear
            sizes = (own * (1 + sigmas * work.spread) for sigmas in (-1.2, 0, 1.2))
            rounds = sum(math.ceil(on_device / max((budget - prefix) // max(size, 1), 1)) for size in sizes) / 3
            return rounds, rounds * budget
        rounds = math.ceil(on_device / max((budget - prefix) // own, 1))
        return rounds, max(rounds * prefix + on_device * own, work.step_longest)


@lru_cache(maxsize=256)
def _per_token(job: Job, width: int) -> tuple[int, int, float, int, int, int]:
    """Return the forward FLOPs of the layers, the head and attention; activation values; and two sizes of weights."""
    shape, attention, activations = job.shape, 0.0, 0
    for layer, count in shape.distinct_layers:
        activations += count * (
            17 * shape.hidden_size + sum(3 * m.active * m.width for m in (layer.mlp, layer.routed) if m)
        )
        if heads := layer.attention:
            span = min(job.workload.span, heads.window or math.inf)
            attention += count * 2 * heads.heads * (heads.key_dim + heads.value_dim) * span
    head = shape.vocab_size * shape.hidden_size
    weights = shape.weights_bytes(width, NF4 if job.method == "qlora" else None)
    return (
        2 * (shape.active_parameters - head),
        2 * head,
        attention,
        activations,
        weights,
        shape.weights_bytes(width) - weights,
    )


class Saves(NamedTuple):
    """What a job writes while it trains."""

    checkpoints: int | None = None  # `None` if they are paced by time
    interval_seconds: float = 300.0
    best_weights: int = 0  # at most one for each evaluation


def saving_seconds(job: Job, saves: Saves, training_seconds: float, local: bool) -> float:
    """Return the time that training waits for checkpoints: each is the weights and two moments, in float32."""
    one = 12 * job.trainable_parameters / (_LOAD_BYTES_PER_SECOND if local else _TRANSFER_BYTES_PER_SECOND)
    paced = training_seconds // max(saves.interval_seconds, 10 * one)  # the trainer spaces slow ones out
    return one * ((paced if saves.checkpoints is None else saves.checkpoints) + saves.best_weights / 3)


def machine_start_seconds(shape: ModelShape) -> float:
    """Return the time that a rented machine takes to install the trainer and download the model."""
    return _INSTALL_SECONDS + shape.weights_bytes() / _TRANSFER_BYTES_PER_SECOND


def overhead_seconds(job: Job, devices: Devices, engine: Engine, local: bool) -> float:
    """Return the time outside steps: starting, loading the model and saving the result."""
    weights = job.shape.weights_bytes()
    saved = weights if job.method == "full" else 4 * job.trainable_parameters
    starting = (_COMPILE_SECONDS[engine] if devices.kind else 0) + weights / _LOAD_BYTES_PER_SECOND
    if local:
        return _LOCAL_START_SECONDS[engine] + starting + saved / _LOAD_BYTES_PER_SECOND
    return machine_start_seconds(job.shape) + starting + saved / _TRANSFER_BYTES_PER_SECOND
