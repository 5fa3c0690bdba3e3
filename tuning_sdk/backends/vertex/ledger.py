"""`vertex.json` in the job folder: every CustomJob of every run, what it cost, and the launcher's sign of life.

Only the launcher writes it. An attempt is entered before its CustomJob is created, so that none can go unrecorded.
Users keep this file, so a new field needs a default.
"""

import time

from pydantic import BaseModel

from tuning_sdk.errors import StorageError
from tuning_sdk.pipeline.folder import JobFolder
from tuning_sdk.pipeline.records import ErrorRecord

FORMAT_VERSION = 1
_FILE = "vertex.json"


class Attempt(BaseModel):
    """One request for a CustomJob. Times are Unix times."""

    number: int
    run: int
    choice: int  # 0 for the planned machine, then each fallback
    machine: str
    usd_per_hour: float
    allowed_seconds: float | None = None  # what was left of the cost limit
    requested_at: float
    name: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    outcome: str = ""

    @property
    def deadline(self) -> float | None:
        """When the cost limit is reached, if there is one and the machine has started."""
        if self.started_at is None or self.allowed_seconds is None:
            return None
        return self.started_at + self.allowed_seconds

    @property
    def cost_usd(self) -> float:
        if self.started_at is None:
            return 0.0
        return max(0.0, (self.ended_at or time.time()) - self.started_at) * self.usd_per_hour / 3600


class Ledger(BaseModel):
    format_version: int = FORMAT_VERSION
    run: int = 0  # the run whose launcher wrote last; `error` is that run's
    heartbeat_at: float = 0.0
    attempts: list[Attempt] = []
    error: ErrorRecord | None = None
    model_name: str | None = None  # in the Model Registry
    trained: bool = False  # so an error is the registration's

    @classmethod
    def read(cls, folder: JobFolder) -> "Ledger":
        file = folder.root / _FILE
        try:
            ledger = cls.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValueError as error:
            raise StorageError(f"{file} is damaged: {error}") from error
        if ledger.format_version > FORMAT_VERSION:
            raise StorageError(f"{file} was written by a newer tuning_sdk. Upgrade this one.")
        return ledger

    def write(self, folder: JobFolder) -> None:
        self.heartbeat_at = time.time()
        (folder.root / _FILE).write_bytes(self.model_dump_json(indent=1).encode())

    @property
    def cost_usd(self) -> float:
        return sum(attempt.cost_usd for attempt in self.attempts)

    @property
    def open_names(self) -> list[str]:
        return [attempt.name for attempt in self.attempts if attempt.name and attempt.ended_at is None]

    @property
    def unsettled(self) -> bool:
        """Whether a CustomJob may still be alive."""
        return any(attempt.ended_at is None for attempt in self.attempts)
