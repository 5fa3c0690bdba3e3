import json
import os
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
from click.testing import CliRunner

import tuning_sdk
from tests.rehearsal.server import wait_for
from tuning_sdk import settings
from tuning_sdk.cli import main
from tuning_sdk.deployment import engines, get_deployment, list_deployments, local
from tuning_sdk.errors import DeploymentError, InvalidRequestError, ModelError, NotFoundError
from tuning_sdk.language_models import ChatModel

# Stands in for vLLM, which needs a GPU. It answers with what it was started with and what it was sent.
VLLM = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

flags = dict(flag[2:].partition("=")[::2] for flag in sys.argv[3:])
assert os.path.isfile(os.path.join(sys.argv[2], "config.json"))
if flags.get("max-model-len") == "13":
    sys.exit("CUDA out of memory")

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        seen = {"flags": flags, "gpus": os.environ["CUDA_VISIBLE_DEVICES"], "body": body, "pid": os.getpid()}
        choice = {"message": {"content": json.dumps(seen)}, "finish_reason": "stop"}
        reply = {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())
    do_POST = do_GET

HTTPServer((flags["host"], int(flags["port"])), Handler).serve_forever()
"""


def processes_of(home):
    """Return the processes that were started from this test's home, however they have detached themselves since."""
    found = psutil.process_iter(["environ"])
    return [p for p in found if p.pid != os.getpid() and (p.info["environ"] or {}).get("TUNING_SDK_HOME") == str(home)]


@pytest.fixture(autouse=True)
def no_strays(isolated_settings):
    yield
    for deployment in list_deployments():
        deployment.remove()
    assert not processes_of(settings.home())


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    program = tmp_path / "bin" / "vllm"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}{VLLM}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(engines, "installed_vllm", lambda: str(program))
    monkeypatch.setattr(local, "local_gpu_ids", lambda: ["4", "5", "6", "7", "8"])


@pytest.fixture
def model(tuned):
    return ChatModel.from_pretrained(tuned.base)


def seen_by(deployment, **options):
    return json.loads(deployment.predict("Hi", **options).text)


def test_the_openai_client_gets_the_tuned_answer_and_removing_leaves_no_process(tuned):
    deployment = ChatModel.from_pretrained(tuned.folder).deploy("router", engine="transformers")
    asked = [{"role": "user", "content": tuned.question}]
    assert deployment.state == "running"
    with openai.OpenAI(base_url=deployment.base_url, api_key="unused", max_retries=0) as client:
        assert [listed.id for listed in client.models.list()] == ["router"]
        for name in ("router", "Qwen/Qwen3-8B", str(tuned.base)):
            reply = client.chat.completions.create(model=name, messages=asked)
            assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (tuned.answer, "stop")
            assert (reply.usage.prompt_tokens, reply.model.partition("@")[0]) == (tuned.prompt_tokens, "router")
        pieces = client.chat.completions.create(model="router", messages=asked, stream=True)
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == tuned.answer
        with pytest.raises(openai.BadRequestError, match="can't set generation_config"):
            client.chat.completions.create(model="router", messages=asked, extra_body={"generation_config": "{}"})

    assert deployment.predict(tuned.question, stop_sequences=[","]).text == "cards"
    assert deployment.predict(tuned.question, max_output_tokens=2).finish_reason == "length"
    sampled = [deployment.predict("Hi", temperature=50, max_output_tokens=8, seed=seed).text for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    with pytest.raises(InvalidRequestError, match="takes at most 2048"):
        deployment.predict("x" * 3000)

    running = processes_of(settings.home())
    assert {link.laddr.ip for p in running for link in p.net_connections() if link.status == "LISTEN"} == {"127.0.0.1"}
    subprocess.run([sys.executable, "-m", "tuning_sdk.cli", "deployments", "remove", "router"], check=True)
    assert not processes_of(settings.home())
    assert deployment.state == "stopped"
    assert not deployment.folder.path.exists()
    assert (tuned.folder / "adapter_model.safetensors").exists()
    with pytest.raises(DeploymentError, match="does not answer"):
        deployment.predict("Hi")


def test_requests_are_spread_over_the_replicas_and_pass_a_dead_one(vllm, model):
    tuning_sdk.init(project="named-but-not-asked-for")
    deployment = model.deploy("pair", replica_num=2, tensor_parallel=2, max_context_length=512, quantization="fp8")
    settings.reset()
    first, second, third, fourth = (seen_by(get_deployment("pair"), top_k=5) for _ in range(4))
    assert sorted(seen["gpus"] for seen in (first, second, third, fourth)) == ["4,5", "4,5", "6,7", "6,7"]
    wanted = {
        "tensor-parallel-size": "2",
        "max-model-len": "512",
        "quantization": "fp8_per_tensor",
        "host": "127.0.0.1",
    }
    assert wanted.items() <= first["flags"].items()
    assert first["body"] == {"messages": [{"role": "user", "content": "Hi"}], "temperature": 1.0, "top_k": 5}

    with pytest.raises(InvalidRequestError, match=r"5 slots, 4 of them in use.*until removed: pair"):
        model.deploy("other", tensor_parallel=2)
    with pytest.raises(InvalidRequestError, match='already a deployment "pair"'):
        model.deploy("pair")
    with pytest.raises(InvalidRequestError, match="belongs to another deployment"):
        model.deploy("other", port=deployment.record.port)

    psutil.Process(first["pid"]).kill()
    with ThreadPoolExecutor(4) as pool:
        assert first["pid"] not in {seen["pid"] for seen in pool.map(seen_by, [deployment] * 8)}
    assert deployment.state == "degraded"

    chat, hello = f"{deployment.base_url}/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
    picture = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}
    with httpx.Client(trust_env=False) as client:
        assert client.post(chat, json=hello, headers={"Host": "elsewhere.test"}).status_code == 400
        assert "only text" in client.post(chat, json=picture).json()["error"]["message"]
        assert client.post(chat, json=hello | {"user": "x" * 2**24}).status_code == 413
        assert client.post(chat.replace("v1/chat/completions", "load_model"), json={"model": "m"}).status_code == 404


def test_another_hosts_command_is_printed_and_survives_a_shell(vllm, tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNING_SDK_HOME", str(tmp_path / "it's $(a) home; `x`"))
    (tmp_path / "hostfile").write_text("localhost slots=1\nworker-2 slots=4\n")
    placing = ["--hostfile", str(tmp_path / "hostfile"), "--device-map", '{"localhost": [[0]], "worker-2": [[3]]}']
    printed = CliRunner().invoke(main, ["deploy", str(tuned.base), "--name", "far", *placing]).stdout.splitlines()
    deployment, command = get_deployment("far"), printed[printed.index("# On worker-2:") + 1]
    port = deployment.replicas[1].port
    assert shlex.split(printed[-1]) == ["ssh", "-N", "-L", f"127.0.0.1:{port}:127.0.0.1:{port}", "worker-2"]
    assert deployment.state == "degraded"
    # Run here, it listens where the tunnel would.
    with subprocess.Popen(f"exec {command}", shell=True, stderr=subprocess.DEVNULL) as replica:
        try:
            wait_for(lambda: deployment.state == "running", 30)
            assert {seen_by(deployment)["gpus"] for _ in range(2)} == {"4", "3"}
        finally:
            replica.kill()


def test_a_server_that_cannot_start_gives_its_log_and_leaves_nothing(vllm, model):
    with pytest.raises(DeploymentError, match=r"(?s)replica-0 .* stopped as it started.*CUDA out of memory"):
        model.deploy("router", max_context_length=13)
    with pytest.raises(NotFoundError):
        get_deployment("router")
    assert not processes_of(settings.home())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "My Model"}, "lower-case letters"),
        ({"host": ""}, "host should match"),
        ({"tensor_parallel": 2}, "this machine has none"),
        ({"device_map": 0}, "this machine has none"),
        ({"engine": "transformers", "quantization": "fp8"}, "Only vLLM"),
        ({"max_context_length": "4k"}, "at most 2,048 tokens"),
        ({"hostfile": "missing"}, "Can't read the hostfile"),
    ],
)
def test_a_bad_request_starts_nothing(model, monkeypatch, arguments, message):
    monkeypatch.setattr(local, "local_gpu_ids", list)
    with pytest.raises(InvalidRequestError, match=message):
        model.deploy(**arguments)
    assert not list_deployments()


def test_a_port_in_use_is_refused(model):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InvalidRequestError, match="Can't listen"):
        model.deploy(port=taken.getsockname()[1])


def test_a_config_alone_cannot_be_deployed(sized_model):
    with pytest.raises(ModelError, match="no safetensors weights"):
        sized_model().deploy()


def test_a_stored_record_still_opens():
    folder = settings.home() / "deployments" / "old"
    folder.mkdir(parents=True)
    replica = {"hostname": "localhost", "gpu_indices": [], "port": 18016, "local": True, "engine": "vllm", "url": ""}
    record = {
        "format_version": 1,
        "name": "old",
        "backend": "local",
        "model": "m",
        "created_at": "2027-01-01T00:00:00Z",
    }
    (folder / "deployment.json").write_text(json.dumps(record | {"replicas": [replica], "added_later": 1}))
    assert get_deployment("old").replicas[0].port == 18016
    with pytest.raises(NotFoundError, match='Did you mean "old"'):
        get_deployment("olde")


def test_a_home_that_cannot_be_written_is_one_clear_error(model):
    (settings.home() / "deployments").write_text("a file")
    with pytest.raises(tuning_sdk.TuningError, match=r"Can't write .*deployments"):
        model.deploy()
