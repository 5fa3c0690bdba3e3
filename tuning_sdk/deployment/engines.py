"""The commands that start vLLM and `transformers serve`, and the requests that each understands."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuning_sdk.architectures import ModelShape
from tuning_sdk.deployment.request import DeploymentRequest, Engine
from tuning_sdk.errors import InvalidRequestError, require_extra
from tuning_sdk.placement import Replica
from tuning_sdk.planning.serving_vllm import model_flags
from tuning_sdk.processes import module_command

# As in `predict`, a request that asks for no sampling gets the likeliest tokens, whatever the model's files prefer.
_PLAIN_DECODING = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}
_ONLY_VLLM_HAS = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0, "ignore_eos": False}
# A server has all that it needs on disk, so nothing that a client sends can make it download anything.
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]
    environment: Mapping[str, str]

    def __str__(self) -> str:
        """The command for a POSIX shell."""
        return shlex.join(["env", *(f"{name}={value}" for name, value in self.environment.items()), *self.arguments])


def installed_vllm() -> str | None:
    return shutil.which("vllm", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]))


def choose_engine(request: DeploymentRequest, *, local: bool) -> Engine:
    engine = request.engine or ("vllm" if installed_vllm() or not local else "transformers")
    if engine == "transformers" and request.quantization not in (None, "none"):
        raise InvalidRequestError("Only vLLM quantizes a model as it loads it. Install it, or leave quantization out.")
    if local and engine == "vllm" and not installed_vllm():
        raise InvalidRequestError('vLLM is not installed. Run `pip install vllm`, or use engine="transformers".')
    if local and engine == "transformers":
        require_extra("train", "Serving without vLLM", "torch", "transformers", "accelerate")
        require_extra("serve", "Serving without vLLM", "openai")
    return engine


def vllm_server_flags(name: str, host: str, port: int) -> list[str]:
    decoding = json.dumps(_PLAIN_DECODING, separators=(",", ":"))
    return [
        f"--served-model-name={name}",
        f"--host={host}",
        f"--port={port}",
        f"--override-generation-config={decoding}",
    ]


def vllm_launch(
    program: str, model: str, name: str, shape: ModelShape, request: DeploymentRequest, replica: Replica, host: str
) -> Launch:
    flags = model_flags(
        shape,
        tensor_parallel=request.tensor_parallel or 1,
        dtype=request.dtype or "auto",
        quantization=request.quantization,
        max_context_length=request.max_context_length,
    )
    # Without VLLM_HOST_IP, vLLM's own processes listen for each other on the network.
    internal = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_PORT": str(replica.ports[1])}
    return Launch([program, "serve", model, *vllm_server_flags(name, host, replica.port), *flags], OFFLINE | internal)


def transformers_launch(model: str, request: DeploymentRequest, replica: Replica, host: str, *, local: bool) -> Launch:
    """With a model on its command line, the server refuses to load any other."""
    program = module_command("transformers.cli.transformers") if local else ["transformers"]
    flags = [f"--host={host}", f"--port={replica.port}", f"--dtype={request.dtype or 'auto'}"]
    if request.max_context_length:
        flags.append(f"--max-model-len={request.max_context_length}")
    if not replica.gpu_indices:
        flags.append("--device=cpu")
    return Launch([*program, "serve", model, *flags], OFFLINE)


def engine_body(engine: str, body: Mapping[str, Any]) -> dict[str, Any]:
    """Return a client's request as `engine` needs it. Each server has one model, so the `model` field is dropped."""
    sent = {name: value for name, value in body.items() if name != "model" and value is not None}
    _refuse_what_reaches_outside(sent)
    if engine == "vllm":
        return sent
    for name, plain in _ONLY_VLLM_HAS.items():
        if sent.pop(name, plain) != plain:
            raise InvalidRequestError(f"This deployment runs `transformers serve`, which has no {name}. vLLM has it.")
    decoding = {name: sent.pop(name, plain) for name, plain in _PLAIN_DECODING.items()}
    if any(isinstance(value, bool) or not isinstance(value, int | float) for value in decoding.values()):
        raise InvalidRequestError(f"{', '.join(decoding)} should be numbers.")
    # By itself it samples only if the model's files say so, whatever the temperature.
    generation = decoding if decoding["temperature"] else {"repetition_penalty": decoding["repetition_penalty"]}
    generation |= {"do_sample": bool(decoding["temperature"]), "min_new_tokens": sent.pop("min_tokens", None)}
    return sent | {"generation_config": json.dumps(generation)}


def _refuse_what_reaches_outside(body: Mapping[str, Any]) -> None:
    """With these, a client could make a server run its template, or fetch a file, a URL or a repository."""
    arguments = body.get("chat_template_kwargs")
    for name in ("generation_config", "chat_template"):
        if name in body or (isinstance(arguments, dict) and name in arguments):
            raise InvalidRequestError(f"A request can't set {name}.")
    messages = body.get("messages")
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if not isinstance(part, dict) or part.get("type") != "text":
                raise InvalidRequestError('A deployment takes only text: each part of a content needs "type": "text".')
