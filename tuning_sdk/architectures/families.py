"""What the trainer can do with each family of models. The planner reads the same table."""

from dataclasses import dataclass

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_LATENT_ATTENTION = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
_DELTA_NET = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
# Linear modules that pick or weigh experts. Adapting them would change which experts a token meets.
_ROUTERS = ("gate", "router", "shared_expert_gate")


@dataclass(frozen=True)
class Family:
    """`lora_targets` is `None` for a family that is not listed: every linear module but the routers is adapted."""

    lora_targets: tuple[str, ...] | None = (*_ATTENTION, *_MLP)
    fast_path: bool = True  # examples share one prefix tree; otherwise each has its own row in the stock model
    on_tpu: bool = True

    def adapts(self, module_name: str) -> bool:
        """Say whether LoRA adapts the linear module of this dotted name within one of the text model's layers."""
        parts = module_name.split(".")
        if self.lora_targets is None:
            return not any(part in _ROUTERS for part in parts)
        return parts[-1] in self.lora_targets


def _plain(*targets: str) -> Family:
    return Family(targets, fast_path=False, on_tpu=False)


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "gemma2": Family(),
    "gemma3": Family(),
    "gemma3_text": Family(),
    "granite": Family(),
    "olmo2": Family(),
    "olmo3": Family(on_tpu=False),
    "smollm3": Family(),
    "phi3": Family(("qkv_proj", "o_proj", "gate_up_proj", "down_proj")),
    "mixtral": Family(_ATTENTION),
    "qwen3_moe": Family(),
    "gemma": _plain(*_ATTENTION, *_MLP),
    "gemma4": _plain(*_ATTENTION, *_MLP),
    "gemma4_text": _plain(*_ATTENTION, *_MLP),
    "gpt_oss": _plain(*_ATTENTION),
    "deepseek_v2": _plain(*_LATENT_ATTENTION, *_MLP),
    "deepseek_v3": _plain(*_LATENT_ATTENTION, *_MLP),
    "qwen3_5": _plain(*_ATTENTION, *_DELTA_NET, *_MLP),
    "qwen3_5_text": _plain(*_ATTENTION, *_DELTA_NET, *_MLP),
    "qwen3_5_moe": _plain(*_ATTENTION, *_DELTA_NET, *_MLP),
    "qwen3_5_moe_text": _plain(*_ATTENTION, *_DELTA_NET, *_MLP),
    # Mamba's fused kernel reads out_proj's weight directly, so an adapter there would be skipped.
    "nemotron_h": _plain(*_ATTENTION, "in_proj", "up_proj", "down_proj"),
    "falcon": _plain("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"),
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba"), _plain("in_proj", "x_proj")),
    "falcon_h1": _plain(*_ATTENTION, "in_proj", *_MLP),
}
UNLISTED = Family(None, fast_path=False, on_tpu=False)


def family_of(model_type: str) -> Family:
    """Return the family of a `model_type` from config.json."""
    return FAMILIES.get(model_type, UNLISTED)
