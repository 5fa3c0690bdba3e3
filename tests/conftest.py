import ipaddress
import os
import socket
from pathlib import Path

import pytest

from tests import tiny_models
from tests.rehearsal.fixtures import rehearsal  # noqa: F401
from tuning_sdk import settings

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def isolated_settings(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TUNING_SDK_HOME", str(tmp_path_factory.mktemp("home")))
    yield
    settings.reset()


@pytest.fixture(autouse=True)
def loopback_only(request, monkeypatch):
    """Fail any test that looks up or connects to a host other than this one, unless it is marked `hub`."""
    if request.node.get_closest_marker("hub"):
        yield
        return
    strays = []

    def check(host):
        try:
            local = host in (None, "", "localhost", socket.gethostname()) or ipaddress.ip_address(host).is_loopback
        except ValueError:
            local = False
        if not local:
            strays.append(host)
            raise OSError(f"Tests may reach only loopback, not {host}.")

    connect, getaddrinfo = socket.socket.connect, socket.getaddrinfo

    def guarded_connect(self, address):
        if self.family in (socket.AF_INET, socket.AF_INET6):
            check(address[0])
        return connect(self, address)

    def guarded_getaddrinfo(host, *args, **kwargs):
        check(host)
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded_getaddrinfo)
    yield
    assert not strays, f"The test tried to reach {strays}."


@pytest.fixture(scope="session")
def test_data():
    """The folder of public configs, data sets and published runs. Tests that use it skip without it."""
    folder = os.environ.get("TUNING_SDK_TEST_DATA")
    if not folder:
        pytest.skip("TUNING_SDK_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("qwen3", **config)` gives the folder of a random model with a tokenizer, built once."""
    built = {}

    def build(model_type="llama", **config):
        key = repr((model_type, sorted(config.items())))
        if key not in built:
            built[key] = tiny_models.save(tmp_path_factory.mktemp(model_type), model_type, **config)
        return built[key]

    return build
