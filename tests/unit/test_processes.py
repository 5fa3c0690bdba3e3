import sys
import time

import psutil

from tuning_sdk.processes import DetachedProcess

# The parent exits at once. Its child leaves the session, ignores SIGTERM and reports its id.
STUBBORN_ORPHAN = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(os.getpid(), flush=True)
    time.sleep(60)
"""


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_stubborn_orphan_is_found_and_stopped_by_another_object(tmp_path):
    log = tmp_path / "log"
    DetachedProcess(tmp_path / "p.json").start([sys.executable, "-c", STUBBORN_ORPHAN], log=log)
    wait_for(log.read_text)
    orphan, found_again = psutil.Process(int(log.read_text())), DetachedProcess(tmp_path / "p.json")
    assert found_again.alive()
    found_again.stop(grace_seconds=0.1)
    assert not found_again.alive()
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


def test_starting_twice_runs_the_program_once(tmp_path):
    process = DetachedProcess(tmp_path / "p.json")
    for _ in range(2):
        process.start([sys.executable, "-c", "print('ran')"], log=tmp_path / "log")
    wait_for(lambda: not process.alive())
    assert (tmp_path / "log").read_text() == "ran\n"
