"""Jobs once submitted: finding, watching, cancelling and resuming them, wherever they run."""

from tuning_sdk.jobs.job import TuningJob
from tuning_sdk.pipeline.records import JobState

__all__ = ["JobState", "TuningJob"]
