"""The fastest layout of a job that fits a set of devices."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tuning_sdk.pipeline.parameters import Dtype, Engine
from tuning_sdk.planning.advice import TIGHT_SHARE
from tuning_sdk.planning.estimate import MemoryEstimate
from tuning_sdk.planning.job import Devices, Job, Layout
from tuning_sdk.planning.memory import Device, MemoryModel, Setup, memory_model
from tuning_sdk.planning.recipe import Recipe
from tuning_sdk.planning.speed import StepClock
from tuning_sdk.planning.tpu_memory import row_tokens, tpu_memory

# Larger micro-batches than these are no faster.
_AMPLE_TOKENS = {"GPU": 8192, "TPU": 8192, "": 1024}
_LEAST_TOKENS = 128


class Fit(NamedTuple):
    """A layout with its figures. If nothing fits, it is the one that needs least memory."""

    layout: Layout
    memory: MemoryEstimate
    step_seconds: float
    fits: bool


def engine_and_dtype(job: Job, devices: Devices) -> tuple[Engine, Dtype]:
    engine = job.pinned.engine or ("jax" if devices.kind == "TPU" else "torch")
    if job.pinned.dtype:
        return engine, job.pinned.dtype
    if devices.kind == "GPU" and not devices.bf16:  # Gemma's activations are beyond float16's range
        return engine, "float32" if job.shape.model_type.startswith("gemma") else "float16"
    return engine, "bfloat16" if devices.bf16 and (devices.kind or engine == "torch") else "float32"


@lru_cache(maxsize=8192)
def fastest_layout(job: Job, devices: Devices) -> Fit:
    """Search micro-batch size, recomputation and sharding. A tight fit is taken only if no faster layout has room."""
    search = _Search(job, devices)
    roomy = TIGHT_SHARE * devices.usable_bytes
    found, smallest = [], []
    for sharded in search.shardings:
        least = (search.required(sharded, search.budgets[-1], search.depths[-1]), sharded)
        smallest.append(least)
        if least[0] <= roomy:
            found += search.layouts_within(roomy, sharded)
        elif least[0] <= devices.usable_bytes:
            found += search.layouts_within(least[0], sharded)
        if found and min(found)[2:] == (search.budgets[0], 0):  # sharding could only slow this down
            break
    if found:
        return search.fit(*min(found)[1:], fits=True)
    return search.fit(min(smallest)[1], search.budgets[-1], search.depths[-1], fits=False)


class _Search:
    def __init__(self, job: Job, devices: Devices) -> None:
        self.job, self.devices, pinned = job, devices, job.pinned
        self.engine, self.dtype = engine_and_dtype(job, devices)
        self.count, depth = pinned.device_count or devices.number, len(job.shape.layers)
        self.clock = StepClock(job, devices, self.engine, self.dtype)
        self.shardings = (pinned.sharding == "shard",) if pinned.sharding else (False, True)[: 1 + (self.count > 1)]
        self.budgets = [pinned.micro_batch_tokens] if pinned.micro_batch_tokens else self._budgets()
        self.depths: range | tuple[int, ...] = range(depth + 1) if self.engine == "torch" else (0, depth)
        if pinned.recomputed_layers is not None:
            self.depths = (min(pinned.recomputed_layers, depth),)
        self.model: MemoryModel | None = None
        if self.engine == "torch":
            device: Device = "cpu" if not devices.kind else "gpu" if devices.bf16 else "old_gpu"
            setup = Setup(job.method, job.lora_rank, self.dtype, job.workload.longest, device, job.workload.most_labels)
            self.model = memory_model(job.shape, setup, _our_recipe(job.lora_dropout))

    def _budgets(self) -> list[int]:
        """Return the micro-batch sizes worth trying, largest first. None is shorter than the longest example."""
        work, jax = self.job.workload, self.engine == "jax"
        prefix = work.shared_prefix if self.job.shape.family.fast_path else 0
        tokens = work.computed_tokens if self.job.shape.family.fast_path else work.sequences * work.step_longest
        busy_step = (tokens - prefix) * (1 + (1.3 if jax else 2.5) * work.spread)
        share = busy_step * math.ceil(work.sequences / self.count) / work.sequences
        first = max(1, math.ceil(share / _AMPLE_TOKENS[self.devices.kind]))
        sizes = [prefix + share / (first * parts) for parts in (1, 2, 4, 8)]
        unit = 128 if self.devices.kind else 16
        floor = max(work.longest, min(_LEAST_TOKENS, sizes[0]))
        exact = [math.ceil(max(size, floor)) for size in (*sizes, floor)]
        return sorted({row_tokens(size) if jax else -(-size // unit) * unit for size in exact}, reverse=True)

    def layouts_within(self, limit: float, sharded: bool) -> Iterator[tuple[float, bool, int, int]]:
        """Yield the time and layout of each micro-batch size, with the least recomputation that stays in `limit`."""
        for budget in self.budgets:

            def fits(recomputed: int, budget: int = budget) -> bool:
                return self.required(sharded, budget, recomputed) <= limit

            index = 0 if fits(self.depths[0]) else bisect_left(self.depths, True, lo=1, key=fits)
            if index < len(self.depths):
                recomputed = self.depths[index]
                yield self.clock.seconds(self.count, sharded, budget, recomputed), sharded, budget, recomputed
            if index == 0 and self.engine == "torch":
                return

    def required(self, sharded: bool, budget: int, recomputed: int) -> int:
        if self.model is None:
            return self._memory(sharded, budget, recomputed).required_bytes
        return self.model.required_bytes(self._tokens(budget), recomputed, self.count if sharded else 1)

    def fit(self, sharded: bool, budget: int, recomputed: int, fits: bool) -> Fit:
        layout = Layout(
            engine=self.engine,
            dtype=self.dtype,
            device_count=self.count,
            sharding="shard" if sharded else "replicate",
            micro_batch_tokens=budget,
            recomputed_layers=recomputed,
        )
        seconds = self.clock.seconds(self.count, sharded, budget, recomputed)
        return Fit(layout, self._memory(sharded, budget, recomputed), seconds, fits)

    def _tokens(self, budget: int) -> int:
        """Return the most tokens in one pass: an example over the budget goes alone, and a step may not fill it."""
        return max(min(budget, self.job.workload.most_tokens), self.job.workload.longest)

    def _memory(self, sharded: bool, budget: int, recomputed: int) -> MemoryEstimate:
        if self.model:
            on_host = max(1, self.count // self.devices.hosts)
            return self.model.estimate(self._tokens(budget), recomputed, self.count if sharded else 1, on_host)
        return tpu_memory(
            self.job.shape,
            method=self.job.method,
            lora_rank=self.job.lora_rank,
            dtype=self.dtype,
            devices=self.count,
            sharding="shard" if sharded else "replicate",
            micro_batch_tokens=max(budget, self.job.workload.longest),
            recomputed_layers=recomputed,
            chip=self.devices.chip if self.devices.kind else "",
        )


@lru_cache(maxsize=16)
def _our_recipe(dropout: float) -> Recipe:
    return Recipe(adapter_dropout=dropout)
