"""Accelerator types and the catalog of machines."""

from typing import Literal, cast, get_args

from tuning_sdk.errors import InvalidRequestError

AcceleratorType = Literal["TPU", "GPU"]
Strategy = Literal["standard", "spot", "flex_start"]


def check_accelerator_type(value: object) -> AcceleratorType:
    """Return `value` if it is a supported accelerator type."""
    supported = get_args(AcceleratorType)
    if value not in supported:
        shown = value if value != "" else '""'
        raise InvalidRequestError(f"Unsupported accelerator type: {shown}. Supported types: {', '.join(supported)}.")
    return cast(AcceleratorType, value)
