"""Checked access to the values in a config.json."""

from collections.abc import Mapping
from typing import Any

from tuning_sdk.errors import ModelError

_LARGEST_DIMENSION = 2**24
_MOST_LAYERS = 1024


class Config:
    """One level of a config.json. A dimension that is absent is an error, because a guess could be far too small."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    def size(self, *names: str, least: int = 1, most: int = _LARGEST_DIMENSION) -> int:
        """Return a dimension, which the file may spell by any of `names`."""
        name = next((name for name in names if self.values.get(name) is not None), None)
        if name is None:
            raise ModelError(
                f"config.json has no {self.prefix}{names[0]}, and the model's size depends on it. Add it to the file."
            )
        value = self.values[name]
        if type(value) is not int or not least <= value <= most:
            raise ModelError(
                f"{self.prefix}{name} in config.json should be a whole number from {least} to {most:,}; "
                f"got {value!r:.40}."
            )
        return value

    def optional(self, *names: str) -> int | None:
        """Return a dimension whose absence has a meaning of its own, such as "no window"."""
        return self.size(*names, most=2**40) if any(self.values.get(name) for name in names) else None

    def nullable(self, name: str) -> int | None:
        """Return a dimension that must be stated, though it may be stated as null."""
        return self.optional(name) if name in self.values else self.size(name)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.values.get(name, default))

    def nested(self, name: str) -> "Config | None":
        values = self.values.get(name)
        if values is not None and not isinstance(values, Mapping):
            raise ModelError(f"{self.prefix}{name} in config.json should be an object; got {values!r:.40}.")
        return None if values is None else Config(values, f"{self.prefix}{name}.")

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embed", "n_embd", "d_model")

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers", "n_layer", "num_layers", most=_MOST_LAYERS)

    def layer_type(self, index: int) -> str | None:
        """Return what `layer_types` says of a layer, if the file has that list."""
        if (types := self.values.get("layer_types")) is None:
            return None
        if not isinstance(types, list) or len(types) < self.depth:
            raise ModelError(f"{self.prefix}layer_types in config.json should list all {self.depth} layers.")
        return str(types[index])
