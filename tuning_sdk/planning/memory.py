"""The peak memory of a torch job, in closed form: the largest of a few moments, never the sum of every part."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from tuning_sdk.architectures import NF4, Layer, ModelShape
from tuning_sdk.architectures.shape import stored_bytes
from tuning_sdk.pipeline.parameters import Dtype
from tuning_sdk.planning.activations import LayerMemory, Style, layer_memory, norm_bytes
from tuning_sdk.planning.estimate import MemoryEstimate
from tuning_sdk.planning.recipe import Recipe
from tuning_sdk.request import Method
from tuning_sdk.units import GIB

_FLOAT = 4
_WHOLE_LOGIT_BYTES = {"whole": 12, "whole_copied": 14, "whole_in_place": 8}
# In the published A100 runs, nvidia-smi showed at least this much more than was allocated,
_CUDA_CONTEXT_BYTES = int(0.92 * GIB)
# and the rest of the gap was typically this share of the memory that comes and goes within a step.
_SLACK_SHARE = 0.25
_GPU_WORKER_HOST_BYTES = 3 * GIB  # torch, CUDA's libraries and the compiler; a judgement
_SYSTEM_HOST_BYTES = 2 * GIB
_CPU_RUNTIME_BYTES = 450 * 2**20


class Kernels(NamedTuple):
    """The sizes in which the trainer's kernels work on a kind of device."""

    alignment: int  # a micro-batch is padded to a multiple of this,
    least_tokens: int  # and to at least this
    logit_rows: int
    softmax_rows: int
    attention_block: int  # 0 for a fused kernel


KERNELS = {
    "gpu": Kernels(128, 256, 1024, 256, 0),
    "old_gpu": Kernels(128, 256, 1024, 256, 256),
    "cpu": Kernels(16, 16, 256, 8, 64),
}


class Setup(NamedTuple):
    """The settings of a job that no layout changes."""

    method: Method
    lora_rank: int
    dtype: Dtype
    context: int  # tokens in the longest sequence
    device: str = "gpu"  # a key of KERNELS
    most_labels: int | None = None  # in a micro-batch; by default every token is one


class _Moment(NamedTuple):
    """Bytes beyond those that stay throughout."""

    phase: str
    activations: int
    logits: int
    buffers: int
    gradients: int


class _Shards(NamedTuple):
    """Bytes that depend on the number of shards alone."""

    weights: int
    gradients: int  # those that stay throughout
    optimizer: int
    trained: int  # values


class MemoryModel:
    """One job's memory on each device, for any micro-batch size, recomputation and number of shards."""

    def __init__(self, shape: ModelShape, setup: Setup, recipe: Recipe) -> None:
        self.shape, self.setup, self.recipe, self.kernels = shape, setup, recipe, KERNELS[setup.device]
        self.ours, self.full = recipe.layers == "ours", setup.method == "full"
        self.width = width = _FLOAT if setup.dtype == "float32" else 2
        packing = shape.quantization or (NF4 if setup.method == "qlora" else None)
        if packing == NF4 and recipe.looped_experts:
            packing = replace(NF4, kinds=("linear", "experts"))
        fused, rank = self.ours and shape.family.fast_path, 0 if self.full else setup.lora_rank
        self.style = Style(recipe, fused, width, rank, packing, setup.context, self.kernels.attention_block * fused)
        self.stream = shape.hidden_size * (_FLOAT if recipe.float32_stream else width)
        self.table = shape.vocab_size * shape.hidden_size
        self.outer = sum(weight.size for weight in shape.outer_weights)

        places: dict[int, list[int]] = {}
        for index, layer in enumerate(shape.layers):
            places.setdefault(id(layer), []).append(index)
        self.kinds = [self._kind(shape.layers[indices[0]], indices) for indices in places.values()]
        kept = {index: kind.memory.kept for kind in self.kinds for index in kind.indices}
        self.kept_before = [0, *accumulate(kept[index] for index in range(len(kept)))]
        self.layer_bytes = sum(kind.stored * len(kind.indices) for kind in self.kinds)
        self.adapters = rank * sum(
            count * sum(weight.dims)
            for layer, count in shape.distinct_layers
            for weight in layer.weights
            if recipe.adapts(weight)
        )
        self.largest = max(
            weight.size
            for group in (shape.outer_weights, *(layer.weights for layer, _ in shape.distinct_layers))
            for weight in group
        )
        self._shards: dict[int, _Shards] = {}
        self._required: dict[tuple[int, int, int], int] = {}

    def _kind(self, layer: Layer, indices: list[int]) -> "_Kind":
        stored = stored_bytes(layer, self.width, self.style.quantization)
        return _Kind(indices, layer_memory(self.shape, indices[0], self.style), stored, layer.parameters)

    def required_bytes(self, tokens: int, recomputed: int, shards: int) -> int:
        """Return what a device must have: the fullest moment's tensors, the runtime and the allocator's slack."""
        if (key := (tokens, recomputed, shards)) not in self._required:
            fullest = max((1 + _SLACK_SHARE) * (a + b + c) + gradients for _, a, b, c, gradients in self._step(*key))
            state = self._state(shards)
            resident = state.weights + state.gradients + state.optimizer
            fullest = max(fullest, *(sum(moment[1:]) for moment in self._between_steps(shards)))
            runtime = _CPU_RUNTIME_BYTES if self.setup.device == "cpu" else _CUDA_CONTEXT_BYTES
            self._required[key] = int(resident + fullest + runtime)
        return self._required[key]

    def estimate(self, tokens: int, recomputed: int, shards: int, workers: int = 1) -> MemoryEstimate:
        """Describe the peak. `workers` is the number of devices that share a host."""
        state, phases = self._state(shards), {}
        resident = state.weights + state.gradients + state.optimizer
        moments = sorted(
            [*self._step(tokens, recomputed, shards), *self._between_steps(shards)], key=lambda m: sum(m[1:])
        )
        for moment in moments:
            phases[moment.phase] = resident + sum(moment[1:])
        peak, required = moments[-1], self.required_bytes(tokens, recomputed, shards)
        return MemoryEstimate(
            peak_bytes=phases[peak.phase],
            required_bytes=required,
            peak_phase=peak.phase,
            weights_bytes=state.weights,
            gradients_bytes=state.gradients + peak.gradients,
            optimizer_bytes=state.optimizer,
            activations_bytes=peak.activations,
            logits_bytes=peak.logits,
            buffers_bytes=peak.buffers,
            phases=phases,
            host_bytes=workers * required if self.setup.device == "cpu" else self._host_bytes(workers),
            disk_bytes=disk_bytes(self.shape, self.shape.text_parameters if self.full else self.adapters, self.full),
        )

    def _state(self, shards: int) -> _Shards:
        if shards not in self._shards:
            width, towers = self.width, 0 if self.ours else self.shape.tower_parameters
            weights = (self.layer_bytes + (self.outer + towers) * width) // shards
            trained = (
                self.shape.text_parameters // shards if self.full else self.adapters // (1 if self.ours else shards)
            )
            master = _FLOAT if self.recipe.master_dtype == "float32" or not self.full else width
            # Our trainer computes with a copy in the type of the arithmetic, unless FSDP makes that copy.
            copied = self.ours and master != width and not (self.full and shards > 1)
            if self.full:
                weights = weights if copied else weights * master // width
            else:
                weights += trained * (width if copied else master)
            self._shards[shards] = _Shards(
                weights, trained * master * self.ours, trained * master * (2 + copied), trained
            )
        return self._shards[shards]

    def _step(self, tokens: int, recomputed: int, shards: int) -> Iterator[_Moment]:
        shape, width, depth, fused = self.shape, self.width, len(self.shape.layers), self.style.fused
        if fused:
            tokens = max(-(-tokens // self.kernels.alignment) * self.kernels.alignment, self.kernels.least_tokens)
        labels, sharded = min(tokens, self.setup.most_labels or tokens), shards > 1
        root = self.outer * width * sharded  # FSDP keeps the embeddings and the head whole throughout a step
        head_gradient = self.table * width * self.full
        kept_before, stream = self.kept_before, self.stream
        saving = kept_before[recomputed] - recomputed * stream
        all_kept = kept_before[depth] - saving

        final, passing = norm_bytes(shape.hidden_size, self.style, shape.model_type)
        last_layer = self.kinds[-1].stored * sharded
        if self.recipe.loss != "chunked":
            per_logit = _WHOLE_LOGIT_BYTES[self.recipe.loss] + 2 * shape.logit_transform * (
                self.recipe.loss == "whole" and shape.model_type != "granite"
            )
            yield _Moment(
                "loss",
                tokens * (all_kept + final + shape.hidden_size * width),
                tokens * shape.vocab_size * per_logit,
                root,
                0,
            )
        else:
            softmax = 2 * _FLOAT * min(labels, self.kernels.softmax_rows) * shape.vocab_size
            if fused or not self.ours:
                logits = min(labels, self.kernels.logit_rows) * shape.vocab_size * width + softmax
                yield _Moment("loss", tokens * (all_kept + final) + 2 * labels * stream, logits, root, head_gradient)
            else:
                whole = labels * shape.vocab_size * width
                logits = (2 + shape.logit_transform) * whole + softmax
                yield _Moment("loss", tokens * (all_kept + final) + self.full * labels * stream, logits, root, 0)

        # Gradients in the type of the arithmetic wait: for the other use of a tied table, for FSDP, or for the optimizer.
        waiting = head_gradient * (sharded or shape.tied_embeddings or not self.ours)
        # FSDP1's hooks on frozen layers hold each layer's input, and its gradient, until the pass ends.
        hoards = sharded and self.recipe.fsdp_version == 1 and not self.full
        shard_gradient = self._state(shards).optimizer // 2 // depth * (self.full and not self.ours)
        for indices, memory, stored, parameters in self.kinds:
            split = bisect_left(indices, recomputed)
            # The last of a kind holds most activations, recomputed or not. The first holds most gradients.
            for index in {indices[-1], indices[max(split - 1, 0)], *(() if self.ours else indices[:1])}:
                below = index * stream + memory.input_apart if index < recomputed else kept_before[index] - saving
                if hoards:
                    below = max(below, all_kept - stream) + (depth - 1 - index) * stream
                buffers = root + 2 * stored * sharded
                done = (depth - 1 - index) * shard_gradient
                if sharded and self.full and index < depth - 1:  # the layer above is still being reduced
                    buffers += parameters * _FLOAT * self.ours
                for per_token, unpacked, own, later in memory.moments:
                    gradients = waiting + done + width * (own + later * (sharded or not self.ours))
                    yield _Moment("backward", tokens * (below + per_token), 0, buffers + unpacked, gradients)
                if sharded and self.full and self.ours:
                    reducing = root + stored + parameters * _FLOAT * (shards + 1) // shards
                    yield _Moment("backward", tokens * (below + stream), 0, reducing, waiting + parameters * width)
        if self.full and self.ours:
            if sharded:
                yield _Moment("backward", 0, 0, self.outer * _FLOAT * (shards + 1) // shards, self.outer * width)
            tables = 3 if shape.tied_embeddings else 1 + sharded
            yield _Moment(
                "backward",
                tokens * stream,
                0,
                root + sharded * self.kinds[0].parameters * _FLOAT,
                tables * head_gradient,
            )
        if sharded:
            yield _Moment("forward", tokens * stream, 0, 2 * root + 2 * last_layer, 0)

    def _between_steps(self, shards: int) -> Iterator[_Moment]:
        state = self._state(shards)
        gradients = 0 if self.ours else state.optimizer // 2
        yield _Moment(
            "optimizer",
            0,
            0,
            state.optimizer // (3 if self.ours else 2) * (self.recipe.optimizer == "foreach"),
            gradients,
        )
        if self.ours and self.full and shards > 1:  # each tensor is gathered whole, and then put in order
            yield _Moment("saving", 0, 0, self.largest * _FLOAT, 0)

    def _host_bytes(self, workers: int) -> int:
        """Only the first worker reads and writes weights, so only the runtime grows with their number."""
        shape = self.shape
        loading = 2 * max(self.largest, *(kind.parameters for kind in self.kinds)) * _FLOAT
        if not shape.family.fast_path:  # transformers' loader joins all the experts in memory
            loading += sum(
                count * w.size * 2
                for layer, count in shape.distinct_layers
                for w in layer.weights
                if w.kind == "experts"
            )
        saving = shape.weights_bytes(self.width) + self.largest * _FLOAT if self.full else 2 * self.adapters * _FLOAT
        return _SYSTEM_HOST_BYTES + workers * _GPU_WORKER_HOST_BYTES + max(loading, saving)


class _Kind(NamedTuple):
    """Layers that are alike."""

    indices: list[int]
    memory: LayerMemory
    stored: int  # bytes of one's weights
    parameters: int


def disk_bytes(shape: ModelShape, trained: int, full: bool) -> int:
    """Count the download, two checkpoints while one replaces the other, the best weights and the result."""
    download = shape.weights_bytes(_FLOAT if shape.stored_dtype == "float32" else 2, shape.quantization)
    return download + trained * (2 * 3 + 1) * _FLOAT + (shape.weights_bytes() if full else trained * _FLOAT)


memory_model = lru_cache(maxsize=256)(MemoryModel)
