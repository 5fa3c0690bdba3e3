"""The job folder, local or in Cloud Storage: where each file lies, and how the records are read and written."""

import json
import os
from collections.abc import Sequence

from tuning_sdk.errors import StorageError
from tuning_sdk.pipeline.records import FORMAT_VERSION, JobRecord, StepMetrics, WorkerStatus
from tuning_sdk.storage import LocalLocation, Location, locate


class JobFolder:
    def __init__(self, root: str | os.PathLike[str] | Location, data_uri: str = "") -> None:
        """The trials of a sweep keep their data once, at `data_uri`."""
        self.root = locate(root)
        self.record = self.root / "job.json"
        self.status = self.root / "status.json"
        self.metrics = self.root / "metrics.jsonl"
        data = locate(data_uri) if data_uri else self.root / "data"
        self.train_data = data / "train"
        self.evaluation_data = data / "evaluation"
        self.chat_format = data / "chat_format"
        self.checkpoints = self.root / "checkpoints"
        self.tensorboard = self.root / "logs"
        self.model = self.root / "model"

    def read_record(self) -> JobRecord:
        try:
            fields = json.loads(self.record.read_bytes())
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise StorageError(
                    f"{self.root} has format {version}, and this tuning_sdk reads up to {FORMAT_VERSION}. Upgrade it."
                )
            return JobRecord.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{self.record} is damaged: {error}") from error

    def write_record(self, record: JobRecord) -> None:
        self.record.write_bytes(record.model_dump_json(indent=1).encode())

    def read_status(self) -> WorkerStatus | None:
        """Return `None` until the worker has started."""
        try:
            return WorkerStatus.model_validate_json(self.status.read_bytes())
        except FileNotFoundError:
            return None

    def write_status(self, status: WorkerStatus) -> None:
        self.status.write_bytes(status.model_dump_json(indent=1).encode())

    def read_metrics(self) -> list[StepMetrics]:
        try:
            *whole_lines, _unfinished = self.metrics.read_bytes().split(b"\n")
        except FileNotFoundError:
            return []
        return [StepMetrics.model_validate_json(line) for line in whole_lines]

    def write_metrics(self, steps: Sequence[StepMetrics], already_written: int = 0) -> None:
        """Make the file hold exactly `steps`. If it has the first `already_written`, a local file only grows."""
        if already_written and isinstance(self.metrics, LocalLocation):
            with self.metrics.path.open("ab") as file:
                file.write(_json_lines(steps[already_written:]))
        else:
            self.metrics.write_bytes(_json_lines(steps))


def _json_lines(steps: Sequence[StepMetrics]) -> bytes:
    return "".join(f"{step.model_dump_json()}\n" for step in steps).encode()
