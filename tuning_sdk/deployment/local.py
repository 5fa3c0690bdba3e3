"""A server for each replica on this machine, commands for those on other hosts, and a gateway before them all."""

import itertools
import logging
import os
import random
import shlex
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import requests
from filelock import FileLock

from tuning_sdk import settings
from tuning_sdk.architectures import ModelShape
from tuning_sdk.deployment import engines
from tuning_sdk.deployment.artifacts import write_servable
from tuning_sdk.deployment.base import Deployment, State
from tuning_sdk.deployment.listening import authority, is_free, is_loopback, listen
from tuning_sdk.deployment.records import DeploymentRecord, ReplicaRecord, deployments_root, stored_records
from tuning_sdk.deployment.request import DeploymentRequest
from tuning_sdk.errors import DeploymentError, InvalidRequestError, require_extra
from tuning_sdk.model_files import ModelFiles
from tuning_sdk.placement import FIRST_PORT, Replica, allocate_replicas, is_this_machine
from tuning_sdk.planning import local_gpu_ids
from tuning_sdk.processes import DetachedProcess, module_command

logger = logging.getLogger(__name__)

_GATEWAY = "gateway"
_PORT_SPREAD = 10000
_POLL_SECONDS = 0.1
_PROBE_SECONDS = 10
_LOG_TAIL_LINES = 15


class LocalDeployment(Deployment):
    @classmethod
    def create(
        cls, record: DeploymentRecord, request: DeploymentRequest, files: ModelFiles, shape: ModelShape
    ) -> "LocalDeployment":
        """Return once the replicas on this machine have answered. If one can't, nothing is left behind."""
        require_extra("serve", "A local deployment", "fastapi", "uvicorn", "httpx")
        with ExitStack() as undo:
            # A server binds its port seconds after it starts, so until then only the records say that it is taken.
            with deployments_root().writing() as root, FileLock(root / ".lock"):
                deployment = cls(_placed(record, request))
                deployment.folder.claim()
                undo.callback(deployment._stop_and_delete)
                deployment.folder.write(deployment.record)
            dtype = write_servable(files, deployment._model_folder, request.dtype)
            # vLLM's "auto" suits the device, but would round float32 to 16 bits.
            deployment._start(request.model_copy(update={"dtype": dtype}) if dtype == "float32" else request, shape)
            undo.pop_all()
        return deployment

    @property
    def base_url(self) -> str:
        return f"{self._gateway_url}/v1"

    @property
    def state(self) -> State:
        if not self._owns_folder():
            return "stopped"
        if not (self.folder.path / "ready").exists():
            return "starting"
        if not self._process(_GATEWAY).alive() or (answering := self._answering()) is None:
            return "stopped"
        return (
            "running" if all(answering) else "degraded" if any(answering) else "starting" if self._waits else "stopped"
        )

    def remove(self) -> None:
        """Replicas on other hosts were started by hand, and are stopped by hand."""
        if self._owns_folder():
            self._stop_and_delete()
            if hosts := sorted({replica.hostname for replica in self.replicas if not replica.local}):
                logger.warning("Stop the replicas on %s yourself.", ", ".join(hosts))

    def _session(self) -> requests.Session:
        session = requests.Session()
        session.trust_env = False  # prompts for this machine don't go by way of a proxy
        return session

    @property
    def _gateway_url(self) -> str:
        return f"http://{authority(self.record.host, self.record.port)}"

    @property
    def _waits(self) -> bool:
        """Whether it has only replicas that somebody else starts."""
        return not any(replica.local for replica in self.replicas)

    @property
    def _model_folder(self) -> Path:
        return self.folder.path / "model" / self.name

    def _process(self, part: str) -> DetachedProcess:
        return DetachedProcess(self.folder.path / f"{part}.process")

    def _stop_and_delete(self) -> None:
        processes = [DetachedProcess(path) for path in self.folder.path.glob("*.process")]
        with ThreadPoolExecutor(len(processes) + 1) as pool:
            list(pool.map(DetachedProcess.stop, processes))
        self.folder.root.delete()

    def _start(self, request: DeploymentRequest, shape: ModelShape) -> None:
        launches = [self._launch(replica, request, shape) for replica in self.replicas]
        replicas = tuple(r.model_copy(update={"command": str(c)}) for r, c in zip(self.replicas, launches, strict=True))
        self.record = self.record.model_copy(update={"replicas": replicas})
        self.folder.write(self.record)

        gateway = engines.Launch(
            module_command("tuning_sdk.deployment.gateway", self.name), {"TUNING_SDK_HOME": str(settings.home())}
        )
        parts = {_GATEWAY: (gateway, lambda: self._answering() is not None)} | {
            f"replica-{index}": (launch, partial(self._generates, replica))
            for index, (replica, launch) in enumerate(zip(replicas, launches, strict=True))
            if replica.local
        }
        for part, (launch, _) in parts.items():
            log = self.folder.path / f"{part}.log"
            self._process(part).start(
                launch.arguments, log=log, environment=launch.environment, cwd=self._model_folder.parent
            )
        self._wait_for({part: is_ready for part, (_, is_ready) in parts.items()}, request.timeout_seconds)
        (self.folder.path / "ready").touch()
        if not is_loopback(self.record.host):
            logger.warning("%s asks for no key: anyone who can reach %s can use it.", self.name, self.record.host)

    def _launch(self, replica: ReplicaRecord, request: DeploymentRequest, shape: ModelShape) -> engines.Launch:
        # transformers calls a model by the path that it was given, so a local server starts beside its folder.
        model = self.name if replica.local else str(self._model_folder)
        host = "127.0.0.1" if replica.local or replica.tunnel else replica.hostname
        if replica.engine == "vllm":
            program = (replica.local and engines.installed_vllm()) or "vllm"
            launch = engines.vllm_launch(program, model, self.name, shape, request, replica, host)
        else:
            launch = engines.transformers_launch(model, request, replica, host, local=replica.local)
        devices = [local_gpu_ids()[index] if replica.local else str(index) for index in replica.gpu_indices]
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(devices), **launch.environment}
        if not devices and "OMP_NUM_THREADS" not in os.environ:
            cores = psutil.cpu_count(logical=False) or 1
            environment["OMP_NUM_THREADS"] = str(max(1, cores // sum(other.local for other in self.replicas)))
        return engines.Launch(launch.arguments, environment)

    def _wait_for(self, checks: Mapping[str, Callable[[], bool]], timeout_seconds: float) -> None:
        deadline, waiting = time.monotonic() + timeout_seconds, list(checks)
        while True:
            waiting = [part for part in waiting if not checks[part]()]
            if ended := [part for part in checks if not self._process(part).alive()]:
                raise self._failure(ended[0], "stopped as it started")
            if not waiting:
                return
            if time.monotonic() > deadline:
                raise self._failure(waiting[-1], f"did not answer within timeout_seconds={timeout_seconds:g}")
            time.sleep(_POLL_SECONDS)

    def _failure(self, part: str, what: str) -> DeploymentError:
        log = self.folder.path / f"{part}.log"
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
        tail = "\n".join(lines[-_LOG_TAIL_LINES:])
        return DeploymentError(f'{part} of "{self.name}" {what}, so the deployment was removed. Its log ends:\n{tail}')

    def _answering(self) -> list[bool] | None:
        """Return which replicas answer the gateway, or `None` if the gateway itself does not."""
        try:
            with self._session() as session:
                return session.get(f"{self._gateway_url}/health", timeout=_PROBE_SECONDS).json()["replicas"]
        except (requests.RequestException, KeyError):
            return None

    def _generates(self, replica: ReplicaRecord) -> bool:
        """`transformers serve` calls itself healthy before it has loaded the weights, so ask for a token."""
        body = engines.engine_body(replica.engine, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
        try:
            with self._session() as session:
                reply = session.post(f"{replica.url}/v1/chat/completions", json=body, timeout=_PROBE_SECONDS)
        except requests.RequestException:
            return False
        if not reply.ok:
            fault = f"answered its first request with {reply.status_code} {reply.text:.500}"
            raise self._failure(f"replica-{self.replicas.index(replica)}", fault)
        return True


def _placed(record: DeploymentRecord, request: DeploymentRequest) -> DeploymentRecord:
    """Return the record with a port for the gateway, and a host, devices and ports for each replica."""
    others = stored_records()
    reserved = {port for other in others for replica in other.replicas for port in replica.ports}
    reserved |= {other.port for other in others}

    def available(port: int) -> bool:
        return port not in reserved and is_free(port)

    # From a random port, so that two users of a machine, who can't read each other's records, seldom meet.
    first_port = FIRST_PORT + random.SystemRandom().randrange(_PORT_SPREAD)
    port = request.port or next(filter(available, itertools.count(first_port)))
    if port in reserved:
        raise InvalidRequestError(f"Port {port} belongs to another deployment. Choose another, or leave port out.")
    listen(request.host, port).close()
    reserved.add(port)

    gpus = len(local_gpu_ids())
    if not (gpus or request.hostfile) and request.device_map != "auto":
        raise InvalidRequestError("device_map names GPUs, and this machine has none. Use replica_num for CPU replicas.")
    size = request.tensor_parallel or 1
    holders = {(r.hostname, index): other.name for other in others for r in other.replicas for index in r.gpu_indices}
    hosts = {"localhost": gpus or (request.replica_num or 1) * size} if request.hostfile is None else request.hostfile
    try:
        placed = allocate_replicas(
            hosts,
            size,
            request.replica_num,
            request.device_map,
            first_port=first_port,
            port_is_free=available,
            taken_devices=holders,
        )
    except InvalidRequestError as error:
        if "in use" not in str(error):
            raise
        names = ", ".join(sorted(set(holders.values())))
        raise InvalidRequestError(f"{error} These deployments keep their devices until removed: {names}.") from None
    replicas = tuple(_described(replica, request, gpus) for replica in placed)
    return record.model_copy(
        update={"host": request.host, "port": port, "replicas": replicas, "replica_num": len(replicas)}
    )


def _described(replica: Replica, request: DeploymentRequest, gpus: int) -> ReplicaRecord:
    local = is_this_machine(replica.hostname)
    fields: dict[str, Any] = dict(replica) | {"local": local, "engine": engines.choose_engine(request, local=local)}
    if local and not gpus:
        if len(replica.gpu_indices) > 1:
            raise InvalidRequestError("tensor_parallel spreads a replica over GPUs, and this machine has none.")
        fields["gpu_indices"] = []  # a slot is then a process on the CPU
    elif local and (last := max(replica.gpu_indices)) >= gpus:
        raise InvalidRequestError(
            f"A replica was given GPU {last} of this machine, which has {gpus}. Correct its slots."
        )
    if not local and not is_loopback(request.host):
        return ReplicaRecord(url=f"http://{authority(replica.hostname, replica.port)}", **fields)
    # The engines ask for no key, so by default a replica on another host listens on its own loopback too.
    forward = f"127.0.0.1:{replica.port}:127.0.0.1:{replica.port}"
    tunnel = "" if local else shlex.join(["ssh", "-N", "-L", forward, replica.hostname])
    return ReplicaRecord(url=f"http://127.0.0.1:{replica.port}", tunnel=tunnel, **fields)
