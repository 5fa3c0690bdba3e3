"""The folder by which another process finds a deployment. A new field needs a default, and an old one stays."""

import json
import logging
from datetime import datetime

from pydantic import ConfigDict

from tuning_sdk import settings
from tuning_sdk.deployment.request import NAME, Engine
from tuning_sdk.errors import InvalidRequestError, StorageError
from tuning_sdk.placement import Replica
from tuning_sdk.request import BackendName
from tuning_sdk.storage import LocalLocation
from tuning_sdk.validation import Frozen

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class ReplicaRecord(Replica):
    """`command` starts the replica on its host. `tunnel`, run on this machine, lets the deployment reach it."""

    model_config = ConfigDict(extra="ignore")

    local: bool
    engine: Engine
    url: str
    command: str = ""
    tunnel: str = ""


class DeploymentRecord(Frozen):
    model_config = ConfigDict(extra="ignore")

    format_version: int = FORMAT_VERSION
    name: str
    backend: BackendName
    model: str
    created_at: datetime
    replica_num: int = 0

    host: str = ""
    port: int = 0
    replicas: tuple[ReplicaRecord, ...] = ()

    parent: str = ""  # projects/P/locations/L
    api_endpoint: str | None = None
    token: str = ""  # tells this deployment's cloud resources from those of another with its name
    artifacts_uri: str = ""
    machine: str = ""
    usd_per_hour: float | None = None  # of all replicas


class DeploymentFolder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.root = LocalLocation(f"{deployments_root()}/{name}")
        self.path = self.root.path
        self._record = self.root / "deployment.json"

    def claim(self) -> None:
        """Take the name, which only one caller can."""
        try:
            self.path.mkdir(parents=True, mode=0o700)
        except FileExistsError:
            raise name_taken(self.name) from None
        except OSError as error:
            raise StorageError(f"Can't create {self.path}: {error.strerror}.") from error

    def write(self, record: DeploymentRecord) -> None:
        self._record.write_bytes(record.model_dump_json(indent=1).encode())

    def read(self) -> DeploymentRecord | None:
        try:
            fields = json.loads(self._record.read_bytes())
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise StorageError(
                    f"{self.root} has format {version}, and this tuning_sdk reads up to {FORMAT_VERSION}. Upgrade it."
                )
            return DeploymentRecord.model_validate(fields)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{self._record} is damaged: {error}") from error


def deployments_root() -> LocalLocation:
    return LocalLocation(str(settings.home() / "deployments"))


def stored_records() -> list[DeploymentRecord]:
    """Return the deployments that were made from this machine. One unreadable record doesn't hide the others."""
    records = []
    for child in deployments_root().children():
        try:
            if NAME.fullmatch(child.name) and (record := DeploymentFolder(child.name).read()):
                records.append(record)
        except StorageError as error:
            logger.warning("%s", error)
    return records


def name_taken(name: str) -> InvalidRequestError:
    return InvalidRequestError(
        f'There is already a deployment "{name}". Choose another name, or run: tuning-sdk deployments remove {name}'
    )
