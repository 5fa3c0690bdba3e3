"""`tune_model` on Vertex AI against a bare `aiplatform.PipelineJob(...).submit()`, each from a cold start.

    python -m benchmarks.vertex_submission [--rounds 7]

Both talk to the rehearsal's loopback stand-in. Ours reads, checks and tokenises the data, reads the quota, plans, and
uploads code and data to an empty folder. The bare call sends a one-step template and does none of that; its Resource
Manager call, which can't be pointed at a stand-in, is stubbed out in its favour. The runs are taken in turn.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from huggingface_hub import snapshot_download
from kfp import compiler, dsl

from tests.rehearsal.vertex import Rehearsal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INIT = """
import sys
from google.auth.credentials import AnonymousCredentials
url, name, file = sys.argv[1:]
cloud = dict(project="p", location="us-central1", staging_bucket=f"gs://staging/{name}",
             credentials=AnonymousCredentials(), api_endpoint=url, api_transport="rest")
"""
BARE = f"""{INIT}
from google.cloud import aiplatform
aiplatform.utils.resource_manager_utils.get_project_number = lambda *args, **kwargs: "1234"
aiplatform.init(**cloud)
aiplatform.PipelineJob("bare", file, job_id=name, pipeline_root=cloud["staging_bucket"]).submit()
"""
OURS = f"""{INIT}
import tuning_sdk
from tuning_sdk.language_models import TextGenerationModel
tuning_sdk.init(**cloud)
TextGenerationModel.from_pretrained("{MODEL}").tune_model(file, accelerator_type="GPU")
"""


@dsl.component(base_image="python:3.12")
def step(text: str) -> None:
    print(text)


@dsl.pipeline
def bare(text: str = "hello") -> None:
    step(text=text)


def measure(program: str, file: Path, rehearsal: Rehearsal) -> tuple[float, float]:
    """Return the seconds until the request to create the pipeline arrived, and the process's CPU seconds."""
    name = f"run-{uuid.uuid4().hex}"
    environment = os.environ | {
        "STORAGE_EMULATOR_HOST": rehearsal.buckets.url,
        "TUNING_SDK_HOME": str(rehearsal.scratch / name),
        "HF_HUB_OFFLINE": "1",
        "NO_GCE_CHECK": "true",
        # Both sides get bytecode, as an installed package has and a checkout may not.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(rehearsal.scratch / "bytecode"),
    }
    cpu_before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.time()
    ended = subprocess.run(
        [sys.executable, "-c", program, rehearsal.url, name, file], env=environment, capture_output=True, text=True
    )
    if ended.returncode:
        sys.exit(ended.stderr)
    arrived = rehearsal.calls("POST", "/pipelineJobs$")[-1].received_at
    return arrived - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        rehearsal = Rehearsal(Path(scratch))
        rehearsal.pipelines = "held"
        template, data = Path(scratch, "bare.yaml"), Path(scratch, "train.jsonl")
        compiler.Compiler().compile(bare, str(template))
        print("| Rows | Delay on each call | Bare, s | Ours, s | Ratio | Bare, CPU s | Ours, CPU s | Ratio |")
        print("|---|---|---|---|---|---|---|---|")
        for rows, latency_seconds in [(20, 0), (2000, 0), (2000, 0.05), (20_000, 0)]:
            rehearsal.latency_seconds = rehearsal.buckets.latency_seconds = latency_seconds
            examples = ({"input_text": f"Why has order {n} not come yet?", "output_text": "late"} for n in range(rows))
            data.write_text("".join(f"{json.dumps(example)}\n" for example in examples))
            pairs = [(measure(BARE, template, rehearsal), measure(OURS, data, rehearsal)) for _ in range(rounds + 1)]
            del pairs[0]  # the warm-up
            cells = [f"{rows:,}", f"{latency_seconds * 1000:.0f} ms"]
            for clock in (0, 1):
                cells += [f"{statistics.median(pair[side][clock] for pair in pairs):.2f}" for side in (0, 1)]
                cells.append(f"{statistics.median(ours[clock] / theirs[clock] for theirs, ours in pairs):.2f}")
            print(f"| {' | '.join(cells)} |", flush=True)
        rehearsal.close()


if __name__ == "__main__":
    main()
