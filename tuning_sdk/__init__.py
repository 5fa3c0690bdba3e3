"""Tune open Hugging Face models on the cheapest TPU or GPU machine that fits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuning_sdk.errors import TuningError
from tuning_sdk.settings import init

if TYPE_CHECKING:
    from tuning_sdk.jobs import TuningJob, get_job, list_jobs
    from tuning_sdk.planning import TuningPlan, estimate_memory

__version__ = "0.1.0"
__all__ = ["TuningError", "TuningJob", "TuningPlan", "estimate_memory", "get_job", "init", "list_jobs"]

# Loaded on first use, so that the worker and the command line import only what they need.
_HOME_OF = {
    "TuningJob": "jobs",
    "get_job": "jobs",
    "list_jobs": "jobs",
    "TuningPlan": "planning",
    "estimate_memory": "planning",
}
_SUBMODULES = ("datasets", "language_models", "placement")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOME_OF:
            return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
