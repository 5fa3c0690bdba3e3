"""Programs that outlive their caller, and that any later process can find and stop."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from tuning_sdk.errors import StorageError
from tuning_sdk.storage import locate

# Descendants inherit this variable. It finds them after their parent has died or they have left the process group,
# as torchrun's ranks do, and it can't match a stranger that was given a recycled process id.
_TAG_VARIABLE = "TUNING_SDK_PROCESS_TAG"


def module_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs `module` in this interpreter, unaffected by files in the working directory."""
    return [sys.executable, "-P", "-m", module, *arguments]


class DetachedProcess:
    """A program and all its descendants. `record` is the file in which they are remembered."""

    def __init__(self, record: Path) -> None:
        self.record = record

    def start(
        self,
        command: Sequence[str],
        *,
        log: Path,
        environment: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        """Start `command` in a session of its own, with its output added to `log`. Does nothing a second time."""
        self.record.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.record.with_suffix(".claimed").touch(exist_ok=False)
        except FileExistsError:
            return
        tag = uuid.uuid4().hex
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(environment or {}), _TAG_VARIABLE: tag},
                cwd=cwd,
                start_new_session=True,
            )
        self._write({"pid": process.pid, "tag": tag})
        threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie

    @property
    def started(self) -> bool:
        return self.record.exists()

    def alive(self) -> bool:
        """Say whether the program or any of its descendants is still running."""
        if (known := self._read()) is None:
            return False
        if _has_tag(known["pid"], known["tag"]):
            return True
        # A process shows no environment for an instant while it starts another program, so look twice.
        if self._members() or self._members(after_seconds=0.02):
            return True
        with contextlib.suppress(StorageError):  # a read-only folder
            self._write({})  # spares later callers the search
        return False

    def stop(self, grace_seconds: float = 10) -> None:
        """Send SIGTERM to every member, then SIGKILL to those that outlast the grace. Returns once all are gone."""
        deadline, warned = time.monotonic() + grace_seconds, set()
        while self.alive():
            for process in self._members():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if time.monotonic() > deadline:
                        process.kill()
                    elif process not in warned:
                        process.terminate()
                        warned.add(process)
            time.sleep(0.05)

    def _members(self, after_seconds: float = 0) -> list[psutil.Process]:
        time.sleep(after_seconds)
        known = self._read()
        return [process for process in psutil.process_iter() if known and _has_tag(process.pid, known["tag"])]

    def _read(self) -> dict[str, Any] | None:
        try:
            return json.loads(self.record.read_bytes()) or None
        except FileNotFoundError:
            return None

    def _write(self, fields: Mapping[str, object]) -> None:
        locate(self.record).write_bytes(json.dumps(fields).encode())


def _has_tag(pid: int, tag: str) -> bool:
    try:
        return psutil.Process(pid).environ().get(_TAG_VARIABLE) == tag
    except psutil.Error:
        return False


def log_tail(log: Path) -> str:
    """Return the end of a program's output, under a heading that names the file."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 1500))
        return f"The end of {log}:\n{file.read().decode(errors='replace').strip()}"
