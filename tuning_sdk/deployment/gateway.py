"""The one address of a local deployment, which passes each request to the least busy replica that answers.

Run as `python -m tuning_sdk.deployment.gateway NAME`.
"""

import asyncio
import itertools
import json
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from typing import Any

import httpx
import uvicorn
from fastapi import FastAPI, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from tuning_sdk.deployment.engines import engine_body
from tuning_sdk.deployment.listening import allowed_hosts, listen
from tuning_sdk.deployment.records import DeploymentFolder, DeploymentRecord, ReplicaRecord
from tuning_sdk.errors import InvalidRequestError

MAX_REQUEST_BYTES = 16 * 2**20  # a million tokens of JSON
REPLICA_HEADER = "x-replica"
_CONNECT_SECONDS = 3
_KEEP_ALIVE_SECONDS = 2  # less than the engines' 5, so that no request is sent on a connection that is closing
_FAILED_PAUSE_SECONDS = 10


class Balancer:
    def __init__(self, replicas: tuple[ReplicaRecord, ...]) -> None:
        self._replicas = replicas
        self._turns = itertools.count()
        self._busy: Counter[int] = Counter()
        self._failed_at: dict[int, float] = {}
        self._client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS),
            headers={"content-type": "application/json"},
            trust_env=False,
        )

    def _in_turn(self) -> list[int]:
        turn, count = next(self._turns), len(self._replicas)

        def rank(index: int) -> tuple[bool, int, int]:
            failed = index in self._failed_at and time.monotonic() < self._failed_at[index] + _FAILED_PAUSE_SECONDS
            return failed, self._busy[index], (index - turn) % count

        return sorted(range(count), key=rank)

    async def forward(self, path: str, body: dict[str, Any]) -> Response:
        for index in self._in_turn():
            replica = self._replicas[index]
            content = json.dumps(engine_body(replica.engine, body))
            request = self._client.build_request("POST", replica.url + path, content=content)
            async with AsyncExitStack() as in_flight:
                self._busy[index] += 1
                in_flight.callback(self._busy.subtract, [index])
                with suppress(httpx.TransportError):
                    reply = await self._client.send(request, stream=True)
                    in_flight.push_async_callback(reply.aclose)
                    if reply.status_code != 503:
                        return _Relay(reply, index, in_flight.pop_all())
            self._failed_at[index] = time.monotonic()
        return _error(503, "No replica of this deployment answers. See `tuning-sdk deployments show`.")

    async def health(self) -> list[bool]:
        async def answers(replica: ReplicaRecord) -> bool:
            try:
                return (await self._client.get(f"{replica.url}/health", timeout=_CONNECT_SECONDS)).is_success
            except httpx.TransportError:
                return False

        return await asyncio.gather(*map(answers, self._replicas))


class _Relay(StreamingResponse):
    """A replica's reply, which counts as in flight until it has been sent or the client has left."""

    def __init__(self, reply: httpx.Response, index: int, in_flight: AsyncExitStack) -> None:
        headers = {"content-type": reply.headers.get("content-type", "application/json"), REPLICA_HEADER: str(index)}
        super().__init__(reply.aiter_bytes(), reply.status_code, headers)
        self._in_flight = in_flight

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._in_flight:
            await super().__call__(scope, receive, send)


def _error(status: int, message: str) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status)


def create_app(record: DeploymentRecord) -> FastAPI:
    """Only these routes are passed on. The engines' others would let a client load, unload or reset models."""
    app, balancer = FastAPI(openapi_url=None, max_body_size=MAX_REQUEST_BYTES), Balancer(record.replicas)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts(record.host))
    app.add_exception_handler(InvalidRequestError, lambda _, error: _error(400, str(error)))

    @app.post("/v1/chat/completions")
    async def chat(body: dict[str, Any]) -> Response:
        if not body.get("messages") or not isinstance(body["messages"], list):
            raise InvalidRequestError("messages should be a list of messages, each with a role and content.")
        return await balancer.forward("/v1/chat/completions", body)

    @app.post("/v1/completions")
    async def completion(body: dict[str, Any]) -> Response:
        return await balancer.forward("/v1/completions", body)

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": record.name, "object": "model", "created": int(record.created_at.timestamp())}
        return JSONResponse({"object": "list", "data": [model | {"owned_by": "tuning-sdk"}]})

    @app.get("/health")
    async def health() -> Response:
        answering = await balancer.health()
        return JSONResponse({"replicas": answering}, 200 if any(answering) else 503)

    return app


def main(name: str) -> None:
    record = DeploymentFolder(name).read()
    assert record is not None
    config = uvicorn.Config(create_app(record), log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listen(record.host, record.port)])


if __name__ == "__main__":
    main(sys.argv[1])
