"""A job's state, from the worker's account and the back end's."""

from collections.abc import Callable
from dataclasses import dataclass

from tuning_sdk.backends.base import RunStatus
from tuning_sdk.backends.selection import backend_of
from tuning_sdk.errors import CostLimitError, JobCancelledError, JobFailedError, TuningError
from tuning_sdk.pipeline.folder import JobFolder
from tuning_sdk.pipeline.records import ErrorRecord, JobRecord, JobState, WorkerStatus


@dataclass(frozen=True)
class Observation:
    state: JobState
    status: WorkerStatus | None = None
    error: TuningError | None = None


def observe_shard(uri: str) -> Observation:
    folder = JobFolder(uri)
    try:
        return observe(folder, folder.read_record())
    except FileNotFoundError:  # its submission was cut short, or the trial's folder has been moved
        return Observation(JobState.FAILED)


def observe(
    folder: JobFolder, record: JobRecord, shard_at: Callable[[str], Observation] = observe_shard
) -> Observation:
    """`shard_at` lets whoever observes many trials ask about each shard once."""
    # The back end is asked first: once it says that the run is over, the status that is read next is the last.
    shard = shard_at(record.parameters.shard_uri) if record.parameters.shard_uri else None
    run = RunStatus(alive=False) if shard else backend_of(record.parameters).observe(folder, record)
    status = folder.read_status()
    if shard:
        run = _share_of(shard, record, status)
    if run.alive:
        return Observation(JobState.RUNNING if status else JobState.PENDING, status)
    if status and status.state in ("succeeded", "stopped"):
        return Observation(JobState(status.state), status)
    if record.submission_error:
        return Observation(JobState.FAILED, status, record.submission_error.exception())
    if record.cancelled or run.cancelled:
        error = JobCancelledError(f"Job {record.id} was cancelled. resume() goes on from its last checkpoint.")
        return Observation(JobState.CANCELLED, status, error)
    if cause := (status and status.error) or run.error:
        return Observation(JobState.FAILED, status, cause.exception())
    what = "was interrupted" if status and status.state == "interrupted" else "ended without a result"
    advice = f"resume() goes on from its last checkpoint. Its files are in {folder.root}."
    return Observation(JobState.FAILED, status, JobFailedError(f"Job {record.id} {what}. {advice}"))


def _share_of(shard: Observation, record: JobRecord, status: WorkerStatus | None) -> RunStatus:
    """Return a trial's run: its part of its shard's."""
    if status and status.state in ("succeeded", "stopped", "failed"):
        return RunStatus(alive=False)
    if not shard.state.ended:
        return RunStatus(alive=not record.cancelled or bool(status and status.state == "running"))
    when = "in the middle of this trial" if status else "before this trial began"
    error: TuningError
    if shard.state is JobState.STOPPED:
        error = CostLimitError(f"Its shard reached the cost limit {when}. Run the sweep with a higher max_cost_usd.")
    else:
        cause = f" The shard's error: {shard.error}" if shard.error else ""
        error = JobFailedError(f"Its shard ended {when}. Run the sweep again to go on.{cause}")
    return RunStatus(alive=False, cancelled=shard.state is JobState.CANCELLED, error=ErrorRecord.of(error))
