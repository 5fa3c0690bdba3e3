"""Memory, time, cost and the choice of machine. Nothing here imports torch or a cloud client."""

from tuning_sdk.planning.estimate import MemoryEstimate
from tuning_sdk.planning.estimator import estimate_memory
from tuning_sdk.planning.local import local_accelerator_type, local_gpu_ids
from tuning_sdk.planning.plan import Quote, Rejection, TuningPlan
from tuning_sdk.planning.planner import plan_job
from tuning_sdk.planning.recipe import Recipe

__all__ = [
    "MemoryEstimate",
    "Quote",
    "Recipe",
    "Rejection",
    "TuningPlan",
    "estimate_memory",
    "local_accelerator_type",
    "local_gpu_ids",
    "plan_job",
]
