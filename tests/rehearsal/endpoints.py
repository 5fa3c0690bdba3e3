"""Vertex AI endpoints for the rehearsal. In place of vLLM, stock transformers answers from the uploaded artifacts."""

import json
import re
import tempfile
from pathlib import Path

from google.cloud.aiplatform_v1 import types

from tests.rehearsal import rules
from tests.rehearsal.server import Refusal, parse
from tests.rehearsal.vertex import PARENT, find, timestamp
from tuning_sdk.storage import locate

ENDPOINT = rf"{PARENT}/endpoints/[^/:]+"


class Endpoints:
    """`outcome` is how deploying ends: "deploys", "hangs", "finishes when cancelled", or an error's message."""

    def __init__(self, rehearsal):
        self.rehearsal, self.resources, self.outcome = rehearsal, {}, "deploys"
        self._pending, self._engines = {}, {}
        route = rehearsal.route
        route("POST", rf"/v1/({PARENT})/endpoints", self._create)
        route("GET", rf"/v1/({PARENT}/endpoints)", lambda r, at: rehearsal.page(r, at, self.resources.values()))
        route("GET", rf"/v1/({ENDPOINT})", lambda _, name: find(self.resources, name))
        route("DELETE", rf"/v1/({ENDPOINT})", self._delete)
        route("POST", rf"/v1/({ENDPOINT}):deployModel", self._deploy)
        route("POST", rf"/v1/({ENDPOINT}):undeployModel", self._undeploy)
        route("GET", rf"/v1/({ENDPOINT})/operations", self._operations)
        route("POST", rf"/v1/({ENDPOINT}/operations/\d+):cancel", self._cancel)
        route("DELETE", rf"/v1/({PARENT}/models/[^/:]+)", self._delete_model)
        route("POST", rf"/v1beta1/({ENDPOINT})/chat/completions", self._chat)

    @property
    def billing(self):
        """The deployed models, and those that are on their way."""
        deployed = [model for resource in self.resources.values() for model in resource.get("deployedModels", [])]
        return [*deployed, *(model for _, model in self._pending.values())]

    def _create(self, request, parent):
        endpoint, endpoint_id = parse(types.Endpoint, request.body), request.query["endpointId"]
        rules.check_resource(endpoint, parent.rpartition("/")[2])
        rules.require(re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", endpoint_id), "Illegal endpoint id.")
        if (name := f"{parent}/endpoints/{endpoint_id}") in self.resources:
            raise Refusal(409, f"{name} already exists.")
        address = {"dedicatedEndpointDns": self.rehearsal.url.removeprefix("http://")}
        self.resources[name] = endpoint | address | {"name": name, "createTime": timestamp()}
        return self.rehearsal.operation(name, self.resources[name])

    def _idle(self, name):
        endpoint = find(self.resources, name)
        rules.require(all(owner != name for owner, _ in self._pending.values()), f"{name} has operations running.")
        return endpoint

    def _deploy(self, request, name):
        self._idle(name)
        body = parse(types.DeployModelRequest, request.body)
        deployed = body["deployedModel"] | {"id": "1"}
        find(self.rehearsal.models, deployed["model"])
        machine = deployed["dedicatedResources"]["machineSpec"]
        on_tpu = machine["machineType"].startswith(("ct", "tpu"))
        rules.require(on_tpu != ("acceleratorType" in machine and "acceleratorCount" in machine), "Wrong accelerator.")
        rules.require(sum(body["trafficSplit"].values()) == 100, "The traffic split must add up to 100.")
        if self.outcome == "deploys":
            self.resources[name]["deployedModels"] = [deployed]
            return self.rehearsal.operation(name, {"deployedModel": deployed})
        if self.outcome not in ("hangs", "finishes when cancelled"):
            return self.rehearsal.operation(name, error={"code": 9, "message": self.outcome})
        operation = self.rehearsal.operation(name)
        self.rehearsal.operations[operation["name"]] = dict(operation)
        self._pending[operation["name"]] = name, deployed
        return operation

    def _operations(self, request, name):
        return {"operations": [found for key, found in self.rehearsal.operations.items() if key.startswith(f"{name}/")]}

    def _cancel(self, request, operation):
        name, deployed = self._pending.pop(operation)
        if self.outcome == "hangs":
            self.rehearsal.operations[operation].update(done=True, error={"code": 1, "message": "Cancelled."})
            return
        self.resources[name]["deployedModels"] = [deployed]
        self.rehearsal.operations[operation].update(done=True, response={})
        raise Refusal(400, "The operation can't be cancelled.")

    def _undeploy(self, request, name):
        endpoint, wanted = self._idle(name), parse(types.UndeployModelRequest, request.body)["deployedModelId"]
        find({model["id"]: model for model in endpoint.get("deployedModels", [])}, wanted)
        del endpoint["deployedModels"]
        return self.rehearsal.operation(name, {})

    def _delete(self, request, name):
        rules.require("deployedModels" not in self._idle(name), "The endpoint has deployed models.")
        del self.resources[name]
        return self.rehearsal.operation(name.rsplit("/", 2)[0], {})

    def _delete_model(self, request, name):
        find(self.rehearsal.models, name)
        rules.require(all(deployed["model"] != name for deployed in self.billing), "The model is deployed.")
        del self.rehearsal.models[name]
        return self.rehearsal.operation(name.rsplit("/", 2)[0], {})

    def _chat(self, request, name):
        (deployed,) = find(self.resources, name)["deployedModels"]
        resource = self.rehearsal.models[deployed["model"]]
        flags = dict(flag[2:].partition("=")[::2] for flag in resource["containerSpec"]["args"] if flag[:2] == "--")
        assert flags["model"] == "$(AIP_STORAGE_URI)"
        assert int(flags["port"]) == resource["containerSpec"]["ports"][0]["containerPort"]
        if request.body.get("model") not in (None, "", flags["served-model-name"]):
            raise Refusal(404, "The model does not exist.")
        assert (json.loads(flags["override-generation-config"]) | request.body)["temperature"] == 0
        tokenizer, model = self._engine(resource["artifactUri"], flags["dtype"])
        prompt = tokenizer.apply_chat_template(
            request.body["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        length, limit = prompt["input_ids"].shape[1], request.body.get("max_tokens", 64)
        reply = model.generate(**prompt, max_new_tokens=limit, do_sample=False)[0, length:]
        message = {"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)}
        return {
            "choices": [{"index": 0, "message": message, "finish_reason": "stop" if len(reply) < limit else "length"}],
            "usage": {"prompt_tokens": length, "completion_tokens": len(reply)},
        }

    def _engine(self, uri, dtype):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        if uri not in self._engines:
            folder = locate(uri).fetch(Path(tempfile.mkdtemp(dir=self.rehearsal.scratch)))
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
            self._engines[uri] = AutoTokenizer.from_pretrained(folder), model
        return self._engines[uri]
