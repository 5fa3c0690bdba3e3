"""The shape of an architecture that has no formula here, found by building it on fake tensors."""

from collections.abc import Mapping
from typing import Any

from tuning_sdk.architectures.shape import ModelShape
from tuning_sdk.errors import ModelError


def traced_shape(config: Mapping[str, Any]) -> ModelShape:
    raise ModelError(f'The architecture "{config["model_type"]}" has no closed-form estimate.')
