"""Runs the worker on each machine of a CustomJob, and stops it if nobody is watching the job any more.

A launcher that is killed outright can't cancel its CustomJob. So the machine checks the job folder, and ends by itself
when the job has been cancelled or resumed elsewhere, or when the launcher has been silent for too long.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from tuning_sdk import settings
from tuning_sdk.backends.vertex.api import CloudApi, pauses
from tuning_sdk.backends.vertex.failures import EXIT_UNSUPERVISED
from tuning_sdk.backends.vertex.hub_access import read_token
from tuning_sdk.backends.vertex.ledger import Attempt, Ledger
from tuning_sdk.errors import StorageError, TuningError
from tuning_sdk.pipeline.folder import JobFolder
from tuning_sdk.pipeline.parameters import PipelineParameters
from tuning_sdk.pipeline.records import ErrorRecord, WorkerStatus

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 600.0
_CHECKPOINT_GRACE_SECONDS = 120.0
_LONGEST_SHUTDOWN_SECONDS = 60.0
_NCCL_SETUP = "/usr/local/gib/scripts/set_nccl_env.sh"  # H200 and B200 hosts need it for RDMA


class Supervision:
    """What the job folder says about this machine's attempt."""

    def __init__(self, folder: JobFolder, number: int) -> None:
        self._folder, self._number = folder, number
        self._heard_at = time.time()
        self.attempt: Attempt | None = None

    def reason_to_stop(self) -> str | None:
        try:
            record, ledger = self._folder.read_record(), Ledger.read(self._folder)
        except FileNotFoundError:
            return "the job folder was deleted"
        except StorageError as error:
            logger.warning("%s", error)
        else:
            self._heard_at = ledger.heartbeat_at
            self.attempt = ledger.attempts[-1] if ledger.attempts else None
            if record.cancelled:
                return "the job was cancelled"
            if not self.attempt or (self.attempt.number, self.attempt.run) != (self._number, record.run):
                return "a later attempt has taken over"
        return "the launcher has gone silent" if time.time() - self._heard_at > SILENCE_SECONDS else None

    def stop_at(self) -> float | None:
        """Return the worker's `stop_at`, or `None` until the launcher has noted when the machine started."""
        if self.attempt is None:
            return None
        if (allowed := self.attempt.allowed_seconds) is None:
            return 0.0
        deadline = self.attempt.deadline
        return deadline and deadline - min(_LONGEST_SHUTDOWN_SECONDS, allowed / 5)


def run(parameters: PipelineParameters, attempt_number: int) -> int:
    """Run the worker to its end and return the container's exit code."""
    folder = JobFolder(parameters.output_dir)
    supervision, waits = Supervision(folder, attempt_number), pauses()
    while not (reason := supervision.reason_to_stop()) and (stop_at := supervision.stop_at()) is None:
        time.sleep(next(waits))
    if reason:
        logger.error("Not starting, because %s.", reason)
        return EXIT_UNSUPERVISED
    environment = dict(os.environ)
    if parameters.hf_token_secret:
        try:
            api = CloudApi(endpoint=parameters.api_endpoint)
            environment["HF_TOKEN"] = read_token(api, parameters.hf_token_secret)
        except TuningError as error:
            folder.write_status(WorkerStatus(state="failed", error=ErrorRecord.of(error)))
            return 1
    earliest = min(filter(None, (parameters.stop_at, stop_at)), default=0.0)
    return _supervise(parameters.model_copy(update={"stop_at": earliest}), environment, supervision)


def _supervise(parameters: PipelineParameters, environment: Mapping[str, str], supervision: Supervision) -> int:
    command = [sys.executable, "-P", "-m", parameters.worker_module, parameters.model_dump_json()]
    if parameters.replica_count > 1 and os.path.exists(_NCCL_SETUP):
        command = ["bash", "-c", f'source {_NCCL_SETUP}; exec "$@"', "bash", *command]
    worker = subprocess.Popen(command, env=environment)
    signal.signal(signal.SIGTERM, lambda *_: worker.terminate())
    waits = pauses()
    while not (reason := supervision.reason_to_stop()):
        with contextlib.suppress(subprocess.TimeoutExpired):
            exit_code = worker.wait(max(1.0, next(waits)))
            return exit_code if exit_code >= 0 else 128 - exit_code
    logger.error("Stopping, because %s.", reason)
    worker.terminate()
    try:
        worker.wait(_CHECKPOINT_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        worker.kill()
    return EXIT_UNSUPERVISED


if __name__ == "__main__":
    given = PipelineParameters.model_validate_json(sys.argv[2])
    settings.init(project=given.project)
    sys.exit(run(given, int(sys.argv[1])))
