"""A job's state, from the worker's account and the back end's."""

from dataclasses import dataclass

from tuning_sdk.backends.selection import backend_of
from tuning_sdk.errors import JobCancelledError, JobFailedError, TuningError
from tuning_sdk.pipeline.folder import JobFolder
from tuning_sdk.pipeline.records import JobRecord, JobState, WorkerStatus


@dataclass(frozen=True)
class Observation:
    state: JobState
    status: WorkerStatus | None = None
    error: TuningError | None = None


def observe(folder: JobFolder, record: JobRecord) -> Observation:
    # The back end is asked first: once it says that the run is over, the status that is read next is the last.
    run = backend_of(record.parameters).observe(folder, record)
    status = folder.read_status()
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
