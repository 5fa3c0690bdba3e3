"""The torch engine: a step as micro-batches on one or many devices, and what it does when one won't fit."""

import gc
import logging
import math
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuning_sdk.architectures.families import family_of
from tuning_sdk.datasets.examples import TokenSequence
from tuning_sdk.datasets.packing import MicroBatch, input_length, label_count
from tuning_sdk.errors import OutOfMemoryError
from tuning_sdk.model_loading import import_bitsandbytes
from tuning_sdk.pipeline.parameters import PipelineParameters
from tuning_sdk.pipeline.records import Measurements
from tuning_sdk.training import host_memory
from tuning_sdk.training.adapter import attach_adapter
from tuning_sdk.training.engine import StepResult
from tuning_sdk.training.layout import Layout
from tuning_sdk.training.model import empty_model, model_files
from tuning_sdk.training.torch import flex_attention, passes
from tuning_sdk.training.torch.group import Group
from tuning_sdk.training.torch.optimizer import Optimizer
from tuning_sdk.training.torch.placement import is_sharded, place_weights
from tuning_sdk.training.weights import StoredWeights

logger = logging.getLogger(__name__)

# A narrower model's operations are too short to share, and on a busy machine each waits for its slowest thread.
_LEAST_WIDTH_FOR_THREADS = 128
_LOSS_SCALE = "loss_scale"
_FIRST_LOSS_SCALE = 2.0**16
_LEAST_LOSS_SCALE = 2.0**-8
_LOSS_SCALE_GROWTH_STEPS = 500
# How CUDA, cuBLAS, torch's CPU allocator and oneDNN put it, where torch raises no error of its own kind.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|ALLOC_FAILED|can't allocate memory|bad_alloc|could not (create|execute) a primitive$"
)
# A device with nothing left to do must still take part in gathering each layer.
_IDLE = [TokenSequence(np.zeros(3, np.int32), np.array([False, False, True]))]


class TorchEngine:
    def __init__(self, parameters: PipelineParameters) -> None:
        if parameters.method == "qlora":
            import_bitsandbytes()
        self._parameters = parameters
        self._group = Group.join(parameters)
        self._layout = Layout.current(parameters)
        self._loss_scale = _FIRST_LOSS_SCALE if parameters.dtype == "float16" else 1.0
        self._most_used = self._used()
        try:
            self._load()
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"The weights and the optimizer don't fit on the device. Use a larger machine. ({error})"
            ) from error
        if self._group.device.type == "cpu":
            torch.set_flush_denormal(True)  # softmax makes many, and some processors take a slow path for each
            host_memory.return_freed_memory()
            host_memory.keep_freed_memory()

    def _load(self) -> None:
        parameters, group = self._parameters, self._group
        files = model_files(parameters)
        dtype = getattr(torch, parameters.dtype)
        model = empty_model(files.config, dtype)
        if group.device.type == "cpu" and model.get_input_embeddings().embedding_dim < _LEAST_WIDTH_FOR_THREADS:
            torch.set_num_threads(1)
        stored = StoredWeights(files, model) if self.is_leader else {}
        self.agree(0)
        if parameters.method != "full":
            attach_adapter(model, parameters)
        self._pass = passes.create_pass(model, _kernels(model, group.device, dtype), group.device)
        self._adapters = [module for name, module in model.named_modules() if name.endswith(".lora_A")]
        self._optimizer = Optimizer(place_weights(model, self._pass, stored, parameters, group), parameters, group)
        if group.device.type == "cpu" and parameters.method == "lora" and not is_sharded(parameters):
            self._pass.arrange_weights()

    @property
    def is_leader(self) -> bool:
        return self._group.rank == 0

    def agree(self, value: int) -> int:
        if self._group.size > 1:
            value, *self._most_used = self._group.largest(value, *self._used())
        return value

    def rehearse(self, longest: TokenSequence) -> None:
        # A CPU that runs out of memory has its process killed, so there is nothing to learn in time.
        if self._group.device.type == "cuda":
            self._accumulate([[longest]], 1.0, 0)

    def train_step(self, sequences: Sequence[TokenSequence], step: int, learning_rate: float) -> StepResult:
        labels, micro_batches = label_count(sequences), self._split(sequences)
        while True:
            loss = self._accumulate(micro_batches[self._group.rank :: self._group.size], 1 / labels, step)
            total, norm = torch.stack([self._group.add_up(loss), self._optimizer.reduce_grads()]).tolist()
            overflowed = self._parameters.dtype == "float16" and math.isfinite(total) and not math.isfinite(norm)
            if not overflowed or self._loss_scale <= _LEAST_LOSS_SCALE:
                break
            # The step is taken again and not skipped, so that float16 learns from the same examples as any type.
            self._loss_scale /= 2
        norm /= self._loss_scale
        if math.isfinite(total) and math.isfinite(norm):
            self._optimizer.update(step, learning_rate, norm, self._loss_scale)
        if self._parameters.dtype == "float16" and step % _LOSS_SCALE_GROWTH_STEPS == 0:
            self._loss_scale *= 2
        return StepResult(total / labels, norm, sum(map(self._pass.size, micro_batches)))

    def evaluate(self, sequences: Sequence[TokenSequence]) -> float:
        self._set_dropout(False)
        with torch.no_grad():
            loss = self._run(self._split(sequences)[self._group.rank :: self._group.size], 0.0)
        self._set_dropout(True)
        return float(self._group.add_up(loss))

    def _set_dropout(self, enabled: bool) -> None:
        if self._parameters.lora_dropout:
            for module in self._adapters:
                module.training = enabled

    def _split(self, sequences: Sequence[TokenSequence]) -> list[MicroBatch]:
        # Replicas shrink their layouts apart, so they share out a step by the one budget that they all know.
        layout = self._layout if is_sharded(self._parameters) or self._group.size == 1 else self._parameters
        return self._pass.split(sequences, layout.micro_batch_tokens, self._group.size)

    def _accumulate(self, micro_batches: list[MicroBatch], weight: float, step: int) -> Tensor:
        if self._parameters.lora_dropout:
            torch.manual_seed(
                np.random.SeedSequence([self._parameters.seed, step, self._group.rank]).generate_state(1)[0]
            )
        return self._run(micro_batches, weight * self._loss_scale * self._optimizer.grad_factor)

    def _run(self, micro_batches: list[MicroBatch], scale: float) -> Tensor:
        """Return this device's summed loss. Unless autograd is off, the gradients become `scale` times its own."""
        while True:
            self._pass.recomputed_layers = self._layout.recomputed_layers
            if torch.is_grad_enabled():
                self._optimizer.zero_grads()
            total, current = torch.zeros((), device=self._group.device), _IDLE
            try:
                for current in self._within_layout(micro_batches):
                    loss = self._pass(current or _IDLE, scale if current else 0.0)
                    if loss.requires_grad:
                        loss.backward()
                    total += loss.detach() if current else 0
                return total
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            loss = total  # lets go of the failed pass's graph
            self._shrink(current or _IDLE)

    def _within_layout(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        if is_sharded(self._parameters):
            return micro_batches
        budget = self._layout.micro_batch_tokens
        if budget < self._parameters.micro_batch_tokens:
            return [part for whole in micro_batches for part in self._pass.split(whole, budget, 1)]
        return [micro_batch for micro_batch in micro_batches if micro_batch]

    def _shrink(self, failed: MicroBatch) -> None:
        self._layout = self._layout.smaller(
            tokens=self._pass.size(failed), longest=max(map(input_length, failed)), layers=len(self._pass.layers)
        )
        self._layout.save(self._parameters)
        if is_sharded(self._parameters):
            # The other devices are waiting inside a collective, so all of them have to start again.
            raise OutOfMemoryError("A device ran out of memory, and the job's processes could not be restarted.")
        logger.warning("The device ran out of memory, which the plan did not expect. Going on with %s.", self._layout)
        self._pass.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        host_memory.return_freed_memory()

    def state(self, *, optimizer: bool) -> Iterator[tuple[str, Tensor]]:
        yield from self._optimizer.state(moments=optimizer)
        if optimizer and self._parameters.dtype == "float16":
            yield _LOSS_SCALE, torch.tensor([self._loss_scale])

    def restore(self, tensors: Mapping[str, Tensor], *, optimizer: bool) -> None:
        self._optimizer.restore(tensors, moments=optimizer)
        if _LOSS_SCALE in tensors and self._parameters.dtype == "float16":
            scale = tensors[_LOSS_SCALE] if self.is_leader else None
            self._loss_scale = float(self._group.from_leader(scale, torch.empty(1), torch.float32))

    def _used(self) -> list[int]:
        """Return this device's peak of tensors, its peak in all, and its layout, so that larger is always worse."""
        device, layout = self._group.device, self._layout
        if device.type == "cuda":
            free, capacity = torch.cuda.mem_get_info(device)
            outside_torch = capacity - free - torch.cuda.memory_reserved(device)
            memory = [torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device) + outside_torch]
        else:
            memory = [0, host_memory.peak_resident_bytes()]
        return [*memory, -layout.micro_batch_tokens, layout.recomputed_layers]

    def measure(self) -> Measurements:
        device = self._group.device
        tensors, in_all, negative_tokens, layers = map(max, self._used(), self._most_used)
        layout = Layout(micro_batch_tokens=-negative_tokens, recomputed_layers=layers)
        return Measurements(
            device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})",
            peak_bytes=tensors or None,
            required_bytes=in_all,
            estimate_missed=layout != Layout.planned(self._parameters),
            **layout.model_dump(),
        )

    def close(self) -> None:
        self._group.leave()


def _kernels(model: Any, device: torch.device, dtype: torch.dtype) -> passes.Kernels:
    if device.type == "cpu":
        return passes.CPU_KERNELS
    wanted = family_of(model.config.model_type).fast_path and torch.cuda.get_device_capability(device) >= (8, 0)
    if wanted and flex_attention.works_for(model.get_decoder(), device, dtype):
        return passes.GPU_KERNELS
    return passes.OLD_GPU_KERNELS


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
