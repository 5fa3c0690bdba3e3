"""The fast path's stand-ins for a layer's attention, MLP and norms.

The stock model still embeds, makes its rotary tables, orders each layer's parts and adds the residuals.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from tuning_sdk.training.torch.pointwise import rms_norm, rotate, rotation
from tuning_sdk.training.torch.projections import Projection


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None, cap: float | None
    ) -> Tensor: ...


@dataclass
class Batch:
    """What the layers need to know of the micro-batch that is passing through."""

    attention: Attention
    # The last layer matters only at these tokens, which have their own attention. `None` computes it for all.
    last_rows: Tensor | None
    last_attention: Attention
    rotations: dict[int, tuple[Tensor, Tensor, int]] = field(default_factory=dict)


class Hooks:
    """Replaces the `forward` of the decoder's parts. Set `batch` before each forward pass."""

    batch: Batch

    def __init__(self, decoder: Any) -> None:
        self._config = decoder.config
        for module in decoder.modules():
            if type(module).__name__.endswith("RMSNorm"):
                module.forward = partial(_norm, module, self._config.model_type.startswith("gemma"))
        for layer in decoder.layers:
            is_last = layer is decoder.layers[-1]
            attention, mlp = layer.self_attn, layer.mlp
            projections = _projection(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"), Projection(attention.o_proj)
            attention.forward = partial(self._attention, attention, *projections, is_last)
            feed_forward = mlp.forward  # of experts, which stay as they are
            if hasattr(mlp, "down_proj"):
                activation = getattr(mlp, "act_fn", None) or mlp.activation_fn
                widen = _projection(mlp, "gate_up_proj", "gate_proj", "up_proj")
                feed_forward = partial(_mlp, widen, activation.forward, Projection(mlp.down_proj))
            mlp.forward = partial(self._at_last_rows, feed_forward) if is_last else feed_forward

    def _attention(
        self,
        module: Any,
        project_in: Projection,
        project_out: Projection,
        is_last: bool,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **_: Any,
    ) -> tuple[Tensor, None]:
        batch, config, width = self.batch, self._config, module.head_dim
        hidden = hidden_states.squeeze(0)
        parts = project_in(hidden)
        if len(parts) == 1:
            heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
            parts = parts[0].split([count * width for count in heads], 1)
        query, key, value = parts
        del parts
        if hasattr(module, "q_norm"):  # over each head, or in OLMo over all of them
            query = module.q_norm(query.view(-1, len(module.q_norm.weight)))
            key = module.k_norm(key.view(-1, len(module.k_norm.weight)))
        query, key, value = (tensor.view(len(hidden), -1, width) for tensor in (query, key, value))
        if getattr(module, "use_rope", True):
            cos, sin = position_embeddings
            if id(cos) not in batch.rotations:
                batch.rotations[id(cos)] = rotation(cos, sin, width, query.dtype)
            query, key = rotate(query, *batch.rotations[id(cos)]), rotate(key, *batch.rotations[id(cos)])
        rows = batch.last_rows if is_last else None
        mixed = (batch.last_attention if is_last else batch.attention)(
            query if rows is None else query.index_select(0, rows),
            key,
            value,
            scale=module.scaling,
            window=_window(module, config),
            cap=soft_cap(config),
        )
        del query, key, value
        (output,) = project_out(mixed.flatten(1))
        return _spread(output, rows, hidden)[None], None

    def _at_last_rows(self, feed_forward: Any, hidden_states: Tensor) -> Tensor:
        if (rows := self.batch.last_rows) is None:
            return feed_forward(hidden_states)
        hidden = hidden_states.squeeze(0)
        return _spread(feed_forward(hidden.index_select(0, rows)[None]).squeeze(0), rows, hidden)[None]


def soft_cap(config: Any) -> float | None:
    # Gemma 3 has this setting too, and its stock attention ignores it.
    return config.attn_logit_softcapping if config.model_type == "gemma2" else None


def _window(attention: Any, config: Any) -> int | None:
    if hasattr(attention, "sliding_window"):
        return attention.sliding_window
    # Other families ignore a window that their config.json happens to have.
    return config.sliding_window if config.model_type in ("mistral", "mixtral", "phi3") else None


def _spread(values: Tensor, rows: Tensor | None, like: Tensor) -> Tensor:
    return values if rows is None else like.new_zeros(like.shape).index_copy_(0, rows, values)


def _norm(module: Any, is_gemma: bool, hidden_states: Tensor) -> Tensor:
    epsilon = module.eps if is_gemma else module.variance_epsilon
    return rms_norm(hidden_states, module.weight, epsilon, plus_one=is_gemma)


def _projection(module: Any, fused: str, *separate: str) -> Projection:
    return Projection(*(getattr(module, name) for name in ([fused] if hasattr(module, fused) else separate)))


def _mlp(
    widen: Projection, activation: Callable[[Tensor], Tensor], narrow: Projection, hidden_states: Tensor
) -> Tensor:
    parts = widen(hidden_states.squeeze(0))
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, 1)
    return narrow.gated(gate, up, activation)[None]
