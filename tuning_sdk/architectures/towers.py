"""Parameter counts of the vision and audio towers that some text models ship with. Tuning never runs them."""

from collections.abc import Callable

from tuning_sdk.architectures.config import Config


def _biased_block(hidden: int, width: int) -> int:
    return 4 * hidden * (hidden + 1) + 2 * hidden * width + width + hidden + 4 * hidden


def _siglip(vision: Config, text_hidden: int) -> int:
    hidden, width, patch = vision.hidden, vision.size("intermediate_size"), vision.size("patch_size")
    embeddings = hidden * (3 * patch**2 + 1 + (vision.size("image_size") // patch) ** 2)
    pooling_head = _biased_block(hidden, width) - hidden if vision.flag("vision_use_head", True) else 0
    return embeddings + vision.depth * _biased_block(hidden, width) + pooling_head + hidden * (3 + text_hidden)


def _gemma4(vision: Config, text_hidden: int) -> int:
    hidden, dim = vision.hidden, vision.size("head_dim")
    heads = vision.size("num_attention_heads") + vision.size("num_key_value_heads")
    block = hidden * (2 * heads * dim + 3 * vision.size("intermediate_size") + 4) + 2 * dim
    embeddings = 2 * vision.size("position_embedding_size") + 3 * vision.size("patch_size") ** 2
    return vision.depth * block + hidden * (embeddings + text_hidden)


def _qwen3_5(vision: Config, text_hidden: int) -> int:
    hidden = vision.hidden
    patch = vision.size("in_channels") * vision.size("temporal_patch_size") * vision.size("patch_size") ** 2
    merged = hidden * vision.size("spatial_merge_size") ** 2
    merger = 2 * hidden + (merged + 1) * (merged + vision.size("out_hidden_size"))
    blocks = vision.size("depth") * _biased_block(hidden, vision.size("intermediate_size"))
    return hidden * (patch + 1 + vision.size("num_position_embeddings")) + blocks + merger


VISION_TOWERS: dict[str, Callable[[Config, int], int]] = {
    "gemma3": _siglip,
    "gemma4": _gemma4,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
}


def position_table(outer: Config) -> int:
    """Count Gemma 4's image positions: one row for each axis."""
    vision = outer.nested("vision_config") if outer.values.get("model_type") == "gemma4" else None
    return 2 * vision.size("position_embedding_size") * vision.hidden if vision else 0


def audio_tower(audio: Config, text_hidden: int) -> int:
    """Count Gemma 4's conformer, which its small models have."""
    hidden, outputs = audio.hidden, audio.size("output_proj_dims")
    channels = audio.values.get("subsampling_conv_channels")
    named = dict(zip(("first", "second"), channels if isinstance(channels, list) else (), strict=False))
    first, second = map(Config(named, "audio_config.subsampling_conv_channels.").size, ("first", "second"))
    subsampling = 10 * first + 9 * first * second + second + first // 4 * second * hidden
    block = hidden * (24 * hidden + 9 + audio.size("conv_kernel_size")) + hidden // audio.size("num_attention_heads")
    return subsampling + audio.depth * block + outputs * (hidden + 1 + text_hidden)
