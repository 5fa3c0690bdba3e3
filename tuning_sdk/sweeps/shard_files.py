"""What a shard's folder holds beside the files of any job. Users keep these files, so a new field needs a default."""

from pydantic import Field

from tuning_sdk.pipeline.folder import JobFolder
from tuning_sdk.storage import Location
from tuning_sdk.validation import Frozen


class Assignment(Frozen):
    """`shard.json`: what the shard is to run. The client writes it once."""

    trials: tuple[str, ...]  # job folders
    hosts: int = 1
    gpu_indices: tuple[int, ...] = ()  # of a local shard, as the replica allocator counts them
    environment: dict[str, str] = Field(default_factory=dict)  # of its trials


class ShardProgress(Frozen):
    """`progress.json`: the shard's own account of its time."""

    started_at: float | None = None
    ended_trials: int = 0
    seconds: dict[str, float] = Field(default_factory=dict)  # by the name of each trial's folder


class ShardFolder(JobFolder):
    def __init__(self, root: str | Location) -> None:
        super().__init__(root)
        self._assignment, self._progress = self.root / "shard.json", self.root / "progress.json"

    def read_assignment(self) -> Assignment:
        return Assignment.model_validate_json(self._assignment.read_bytes())

    def write_assignment(self, assignment: Assignment) -> None:
        self._assignment.write_bytes(assignment.model_dump_json(indent=1).encode())

    def read_progress(self) -> ShardProgress:
        try:
            return ShardProgress.model_validate_json(self._progress.read_bytes())
        except FileNotFoundError:
            return ShardProgress()

    def write_progress(self, progress: ShardProgress) -> None:
        self._progress.write_bytes(progress.model_dump_json(indent=1).encode())
