"""A forward pass from a micro-batch to its loss: as one prefix tree, or as separate rows of the stock model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tuning_sdk.architectures.families import family_of
from tuning_sdk.datasets import packing
from tuning_sdk.datasets.examples import TokenSequence
from tuning_sdk.datasets.packing import MicroBatch, PrefixTree
from tuning_sdk.training import host_memory
from tuning_sdk.training.model import decoder_layers, logit_transform
from tuning_sdk.training.torch import blocked_attention, flex_attention, loss, matmuls
from tuning_sdk.training.torch.blocked_attention import BlockedAttention
from tuning_sdk.training.torch.hooks import Attention, Batch, Hooks


@dataclass(frozen=True)
class Kernels:
    """All that differs between a CPU's step and a GPU's."""

    attention: Callable[..., Attention]
    alignment: int  # a tree is padded to a multiple of this
    least_tokens: int
    chunks: loss.Chunks
    # It saves up to a layer's work. On a GPU it would cost a second attention kernel and a fixed memory estimate.
    trims_last_layer: bool = False


# A CPU's matmul kernels are built for each shape, and padding lets them be used again.
CPU_KERNELS = Kernels(
    partial(BlockedAttention, blocking=blocked_attention.CPU_BLOCKING), 16, 16, loss.CPU_CHUNKS, trims_last_layer=True
)
GPU_KERNELS = Kernels(
    flex_attention.FlexAttention, flex_attention.BLOCK_TOKENS, flex_attention.LEAST_TOKENS, loss.GPU_CHUNKS
)
OLD_GPU_KERNELS = Kernels(
    partial(BlockedAttention, blocking=blocked_attention.GPU_BLOCKING),
    flex_attention.BLOCK_TOKENS,
    flex_attention.LEAST_TOKENS,
    loss.GPU_CHUNKS,
)


class Pass(nn.Module, ABC):
    """The module that FSDP takes as its root. The first `recomputed_layers` keep only their input."""

    def __init__(self, model: Any, kernels: Kernels, device: torch.device) -> None:
        super().__init__()
        self.kernels = kernels
        self.device = device
        self.recomputed_layers = 0
        self.layers = list(decoder_layers(model))
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._run_layer, index, layer.forward)

    def _run_layer(self, index: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if index < self.recomputed_layers and torch.is_grad_enabled():
            return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
        return forward(*arguments, **options)

    def _tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def join_adapters(self) -> None:
        """Call this once the weights are placed."""

    def arrange_weights(self) -> None:
        """Lay out frozen, whole weights for a CPU's kernels, where that pays."""

    @abstractmethod
    def split(self, sequences: Sequence[TokenSequence], token_budget: int, devices: int) -> list[MicroBatch]: ...

    @abstractmethod
    def size(self, micro_batch: MicroBatch) -> int:
        """Count the tokens that the pass computes."""

    @abstractmethod
    def forward(self, micro_batch: MicroBatch, scale: float) -> Tensor:
        """Return the summed loss. Its backward pass gives the gradient of `scale` times that."""


def create_pass(model: Any, kernels: Kernels, device: torch.device) -> Pass:
    return (TreePass if family_of(model.config.model_type).fast_path else RowsPass)(model, kernels, device)


class TreePass(Pass):
    def __init__(self, model: Any, kernels: Kernels, device: torch.device) -> None:
        super().__init__(model, kernels, device)
        self.decoder = model.get_decoder()
        self.head = model.get_output_embeddings()
        self._logits = matmuls.Linears(self.head)
        self._transform = logit_transform(model)
        self._hooks = Hooks(self.decoder)
        rope = self.decoder.config.rope_parameters
        self._short_limit = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        # transformers builds no mask for a kind of attention that it doesn't know.
        self.decoder.config._attn_implementation_internal = "prefix_tree"

    def join_adapters(self) -> None:
        for projection in self._hooks.projections:
            projection.join_adapters()

    def arrange_weights(self) -> None:
        layers = [projection.linears for projection in self._hooks.projections]
        if matmuls.worth_arranging(*layers):
            for linears in layers:
                linears.arrange()
                for module in linears.modules:
                    host_memory.discard(module.weight)
                    module.weight = None
        if matmuls.worth_arranging(self._logits):  # its weight stays, since it may be the embedding's too
            self._logits.arrange()

    def split(self, sequences: Sequence[TokenSequence], token_budget: int, devices: int) -> list[MicroBatch]:
        if self._short_limit is None:
            return packing.micro_batches(sequences, token_budget, devices=devices)
        # Phi's long RoPE picks its frequencies by the longest sequence in a pass, so the two kinds can't share one.
        kinds: tuple[MicroBatch, MicroBatch] = ([], [])
        for sequence in sequences:
            kinds[packing.input_length(sequence) <= self._short_limit].append(sequence)
        return [part for kind in kinds for part in packing.micro_batches(kind, token_budget, devices=devices)]

    def size(self, micro_batch: MicroBatch) -> int:
        return packing.computed_tokens(micro_batch)

    def forward(self, micro_batch: MicroBatch, scale: float) -> Tensor:
        kernels, tree = self.kernels, PrefixTree.of(micro_batch)
        tree = tree.padded(max(-(-len(tree) // kernels.alignment) * kernels.alignment, kernels.least_tokens))
        attention = kernels.attention(tree, self.device)
        self._hooks.batch = Batch(attention, None, attention)
        if kernels.trims_last_layer:
            needed = np.isin(np.arange(len(tree)), tree.scored)
            needed[np.flatnonzero(~needed)[::-1][: -needed.sum() % kernels.alignment]] = True
            rows = np.flatnonzero(needed)
            self._hooks.batch = Batch(attention, self._tensor(rows), kernels.attention(tree, self.device, queries=rows))
        # Copied before the first kernel is queued, since a copy from the host waits for the device.
        tokens, positions, scored, labels = map(self._tensor, (tree.tokens, tree.positions, tree.scored, tree.labels))
        hidden = self.decoder(input_ids=tokens[None], position_ids=positions[None], use_cache=False).last_hidden_state
        hidden = hidden.squeeze(0).index_select(0, scored)
        return loss.head_loss(hidden, self._logits, labels, scale, self._transform, kernels.chunks)


class RowsPass(Pass):
    """For any causal model. Rows are padded on the right, where no earlier token can see it."""

    def __init__(self, model: Any, kernels: Kernels, device: torch.device) -> None:
        super().__init__(model, kernels, device)
        self.model = model

    def split(self, sequences: Sequence[TokenSequence], token_budget: int, devices: int) -> list[MicroBatch]:
        return packing.micro_batches(sequences, token_budget, devices=devices, share_prefixes=False)

    def size(self, micro_batch: MicroBatch) -> int:
        return packing.padded_tokens(micro_batch)

    def forward(self, micro_batch: MicroBatch, scale: float) -> Tensor:
        width = max(map(packing.input_length, micro_batch))
        ids, trained = np.zeros((len(micro_batch), width + 1), np.int64), np.zeros((len(micro_batch), width + 1), bool)
        for row, sequence in enumerate(micro_batch):
            stop = packing.input_length(sequence) + 1
            ids[row, :stop], trained[row, :stop] = sequence.ids[:stop], sequence.trained[:stop]
        tokens, labels = self._tensor(ids[:, :-1].copy()), self._tensor(ids[:, 1:][trained[:, 1:]])
        scored = self._tensor(np.flatnonzero(trained[:, 1:]))

        def answers_only(_head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1).index_select(0, scored)[None]

        # The model still scales or caps the logits in its own way.
        with self.model.get_output_embeddings().register_forward_pre_hook(answers_only):
            logits = self.model(input_ids=tokens, use_cache=False).logits.flatten(0, 1)
        if len(logits) != len(scored):  # the model used its head's weight without calling the head
            logits = logits.index_select(0, scored)
        return loss.logit_loss(logits, labels, scale, self.kernels.chunks)
