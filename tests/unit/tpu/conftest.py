import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


def _call(name, args, kwargs):
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # compiling takes longer here than running
    from tests.unit.tpu import probes

    return getattr(probes, name)(*args, **kwargs)


class Probes:
    def __init__(self, pool):
        self._pool = pool

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._pool.submit(_call, name, args, kwargs).result()


@pytest.fixture(scope="session")
def probes():
    """The functions of probes.py, run in one other process: importing torchax changes torch for good."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield Probes(pool)
