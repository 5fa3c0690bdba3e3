"""What every deployment can do, wherever it runs."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from tuning_sdk.deployment.records import DeploymentFolder, DeploymentRecord, ReplicaRecord
from tuning_sdk.errors import DeploymentError, InvalidRequestError
from tuning_sdk.generation import GenerationConfig, GenerationOptions, InputOutputTextPair, TextGenerationResponse
from tuning_sdk.inference.prompts import PromptInput, as_chat, opening_turns
from tuning_sdk.request import BackendName
from tuning_sdk.validation import Frozen

if TYPE_CHECKING:
    import requests

# "degraded": only some replicas answer. "stopped": nothing answers, and only remove() is left to do.
State = Literal["starting", "running", "degraded", "stopped"]

_CONNECT_SECONDS = 30


class DeploymentSummary(Frozen):
    name: str
    backend: BackendName
    state: State | None  # `None` if Vertex AI could not be asked
    model: str
    base_url: str | None
    created_at: datetime
    replica_num: int
    machine: str
    usd_per_hour: float | None
    replicas: tuple[ReplicaRecord, ...]


class Deployment(ABC):
    """It outlives this program, until `remove()`. In a `with` block it is removed at the end."""

    def __init__(self, record: DeploymentRecord) -> None:
        self.record = record
        self.name = record.name
        self.folder = DeploymentFolder(record.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @property
    @abstractmethod
    def base_url(self) -> str:
        """What an OpenAI client takes as its `base_url`."""

    @property
    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def remove(self) -> None:
        """Stop every server and delete the copy of the model that was made for them. The tuned model stays."""

    @abstractmethod
    def _session(self) -> "requests.Session": ...

    @property
    def replicas(self) -> tuple[ReplicaRecord, ...]:
        """Where each replica is and what starts it. Empty on Vertex AI, which places them itself."""
        return self.record.replicas

    def summary(self) -> DeploymentSummary:
        state, base_url = self._observed()
        stored = {name: value for name, value in self.record if name in DeploymentSummary.model_fields}
        return DeploymentSummary(state=state, base_url=base_url, **stored)

    def _observed(self) -> tuple[State | None, str | None]:
        return self.state, self.base_url

    def _owns_folder(self) -> bool:
        """False once the name has passed to a later deployment, which this object must not touch."""
        stored = self.folder.read()
        return stored is not None and stored.token == self.record.token

    def predict(
        self,
        prompt: PromptInput,
        *,
        context: str | None = None,
        examples: Sequence[InputOutputTextPair] | None = None,
        generation_config: GenerationConfig | Mapping[str, Any] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> TextGenerationResponse:
        """Have one of the replicas answer, with the arguments of a model's `predict`."""
        config = GenerationConfig.of(generation_config, options)
        chat = as_chat(prompt, opening_turns(context, examples))
        body = {"model": self.name, "messages": list(map(_openai_message, chat.turns)), **_openai_settings(config)}
        reply = self._complete(body | ({"tools": chat.tools} if chat.tools else {}))
        before = chat.turns[-1]["content"] if config.return_full_text else ""
        first, *others = (
            TextGenerationResponse(
                before + _cut(choice["message"].get("content") or "", config.stop_sequences),
                reply["usage"]["prompt_tokens"],
                reply["usage"]["completion_tokens"],
                "length" if choice["finish_reason"] == "length" else "stop",
            )
            for choice in reply["choices"]
        )
        return replace(first, other_candidates=tuple(others))

    def _complete(self, body: Mapping[str, Any]) -> dict[str, Any]:
        import requests

        try:
            with self._session() as session:
                reply = session.post(f"{self.base_url}/chat/completions", json=body, timeout=(_CONNECT_SECONDS, None))
            if reply.ok:
                return reply.json()
        except requests.RequestException as error:
            raise DeploymentError(f'The deployment "{self.name}" does not answer: {error}') from error
        failure = InvalidRequestError if reply.status_code in (400, 413, 422) else DeploymentError
        raise failure(f'The deployment "{self.name}" answered {reply.status_code}: {reply.text:.500}')


def _openai_message(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """On the wire, a call's arguments are JSON text."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in turn.get("tool_calls") or ()
    ]
    return {**turn, "tool_calls": calls} if calls else turn


def _openai_settings(config: GenerationConfig) -> dict[str, Any]:
    """Return the request's fields. top_k, min_tokens and ignore_eos are vLLM's additions to the protocol."""
    if config.max_length:
        raise InvalidRequestError("A deployment's total length is fixed when it is made. Use max_output_tokens.")
    fields = {
        "max_tokens": config.max_output_tokens,
        "min_tokens": config.min_new_tokens,
        "top_k": config.top_k or (config.top_p == 0 and 1),
        "top_p": config.top_p,
        "n": config.candidate_count > 1 and config.candidate_count,
        "stop": list(config.stop_sequences),
        "ignore_eos": config.ignore_eos,
        "presence_penalty": config.presence_penalty,
        "frequency_penalty": config.frequency_penalty,
        "logit_bias": config.logit_bias,
    }
    seed = {} if config.seed is None else {"seed": config.seed}
    temperature = (config.temperature or 1.0) if config.samples else 0.0
    return {"temperature": temperature, **seed, **{name: value for name, value in fields.items() if value}}


def _cut(text: str, stop_sequences: Sequence[str]) -> str:
    """`transformers serve` leaves the stop string in the reply."""
    return re.split("|".join(map(re.escape, stop_sequences)), text, maxsplit=1)[0] if stop_sequences else text
