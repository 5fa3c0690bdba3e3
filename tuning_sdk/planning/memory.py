"""The peak memory of a torch step, in closed form."""

from functools import lru_cache
from typing import NamedTuple

from tuning_sdk.architectures import NF4, ModelShape
from tuning_sdk.pipeline.parameters import Dtype
from tuning_sdk.planning.estimate import MemoryEstimate
from tuning_sdk.planning.recipe import Recipe
from tuning_sdk.request import Method
from tuning_sdk.units import GIB


class Setup(NamedTuple):
    method: Method
    lora_rank: int
    dtype: Dtype
    context: int
    on_cpu: bool


class MemoryModel:
    def __init__(self, shape: ModelShape, setup: Setup, recipe: Recipe) -> None:
        self.shape, self.width, self.full = shape, 4 if setup.dtype == "float32" else 2, setup.method == "full"
        self.weights = shape.weights_bytes(self.width, NF4 if setup.method == "qlora" else None)
        self.trained = shape.text_parameters if self.full else shape.lora_parameters(setup.lora_rank)
        layer = max(shape.layers, key=lambda layer: layer.parameters)
        self.layer = self.width * (
            10 * shape.hidden_size + sum(4 * m.width * m.active for m in (layer.mlp, layer.routed) if m)
        )

    def _parts(self, tokens: int, recomputed: int, shards: int) -> tuple[int, ...]:
        depth, trained = len(self.shape.layers), self.trained // (shards if self.full else 1)
        activations = tokens * (
            (depth - recomputed + 2) * self.layer + recomputed * self.shape.hidden_size * self.width
        )
        buffers = 2 * self.weights // depth + 4 * self.shape.vocab_size * self.shape.hidden_size if shards > 1 else 0
        return self.weights // shards, 4 * trained, 12 * trained, activations, 2560 * self.shape.vocab_size, buffers

    def required_bytes(self, tokens: int, recomputed: int, shards: int) -> int:
        parts = self._parts(tokens, recomputed, shards)
        return sum(parts) + parts[3] // 4 + GIB

    def estimate(self, tokens: int, recomputed: int, shards: int, workers: int) -> MemoryEstimate:
        parts = self._parts(tokens, recomputed, shards)
        names = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")
        return MemoryEstimate(
            peak_bytes=sum(parts),
            required_bytes=self.required_bytes(tokens, recomputed, shards),
            peak_phase="backward",
            host_bytes=(4 + 3 * workers) * GIB,
            disk_bytes=2 * self.shape.total_parameters + 26 * self.trained,
            **{f"{name}_bytes": part for name, part in zip(names, parts, strict=True)},
        )


memory_model = lru_cache(maxsize=256)(MemoryModel)
