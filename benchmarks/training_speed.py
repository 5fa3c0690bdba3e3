"""Tune with `tune_model` and with TRL at its best, in turn on the same rows, and print the ratio of their speeds.

    TUNING_SDK_TEST_DATA=... python benchmarks/training_speed.py [--threads 2] [--model ID] [CASE ...]

Both train a rank-16 adapter from the same start, with 8 rows a step and the same schedule. Speed is all tokens of
the examples over the wall time of the steps, leaving out the first. The two take several turns, and a row
shows the pair with the middle ratio. Run it on an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tuning_sdk.architectures.families import family_of
from tuning_sdk.jobs import TuningJob
from tuning_sdk.language_models import ChatModel
from tuning_sdk.model_files import ModelFiles
from tuning_sdk.pipeline.folder import JobFolder
from tuning_sdk.training.environment import with_defaults

BATCH_SIZE = 8
LEARNING_RATE = 2e-4


@dataclass(frozen=True)
class Case:
    steps: int
    target: float
    trl_rows: int  # in each of TRL's forward passes: the fastest that was tried


CASES = {
    "banking77": Case(steps=20, target=3, trl_rows=8),
    "gsm8k": Case(steps=5, target=2, trl_rows=1),
    "mathdial": Case(steps=3, target=2, trl_rows=1),
    "system-prompt": Case(steps=3, target=10, trl_rows=1),
    "passages": Case(steps=3, target=2, trl_rows=1),
}


@dataclass(frozen=True)
class Run:
    seconds: float  # of every step but the first
    first_step_seconds: float  # from the call to the end of the first step
    losses: list[float]
    peak_bytes: int


def chats(case: str, count: int, folder: Path) -> list[list[dict[str, str]]]:
    def read(name: str) -> list[dict]:
        return [json.loads(line) for line in (folder / f"{name}_train.jsonl").read_text(encoding="utf-8").splitlines()]

    def chat(question: str, answer: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    if case == "mathdial":
        return [row["messages"] for row in read(case)[:count]]
    if case == "passages":  # two worked problems, no shared prefix, and an answer of a few tokens
        rows = read("gsm8k")
        texts = [f"{row['input_text']}\n{row['output_text']}" for row in rows[: 2 * count]]
        return [
            chat(f"{first}\n\n{second}\n\nWhat is the first problem's result?", first.split()[-1])
            for first, second in zip(texts[::2], texts[1::2], strict=True)
        ]
    system = []
    if case == "system-prompt":
        system = [{"role": "system", "content": (folder / "banking77_system_prompt.txt").read_text(encoding="utf-8")}]
    rows = read("gsm8k" if case == "gsm8k" else "banking77")[:count]
    return [system + chat(row["input_text"], row["output_text"]) for row in rows]


def run_ours(model: str, data: Path, steps: int) -> tuple[Run, TuningJob]:
    started = time.time()
    job = ChatModel.from_pretrained(model).tune_model(
        data,
        train_steps=steps,
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        shuffle=False,
        pipeline_parameters={"warmup_steps": 0},
    )
    folder = JobFolder(job.output_dir)
    while not folder.read_metrics() and not job.state.ended:
        time.sleep(0.1)
    first_step_seconds = time.time() - started
    job.wait(progress=False)
    metrics, status = job.metrics(), folder.read_status()
    assert status and status.measured.required_bytes
    return Run(metrics.seconds[1:].sum(), first_step_seconds, list(metrics.loss), status.measured.required_bytes), job


def run_trl(model: str, **options: object) -> Run:
    files = ModelFiles(model)
    settings = {
        "model": str(files.folder()),
        "targets": family_of(files.config["model_type"]).lora_targets or "all-linear",
        "batch_size": BATCH_SIZE,
        "learning_rate": LEARNING_RATE,
    }
    command = [sys.executable, str(Path(__file__).with_name("trl_peer.py")), json.dumps(settings | options)]
    # Bounding oneDNN's caches saves TRL memory and costs it speed, so it keeps the larger ones.
    environment = with_defaults(os.environ) | {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024", "LRU_CACHE_CAPACITY": "1024"}
    started = time.time()
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(f"TRL failed:\n{finished.stderr[-3000:]}")
    result = json.loads(finished.stdout.splitlines()[-1])
    ends = result["ends"]
    return Run(ends[-1] - ends[0], ends[0] - started, result["losses"], result["peak_bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3, help="pairs of runs for each case")
    parser.add_argument("--steps", type=int, help="in place of each case's own; at least 2")
    parser.add_argument("--trl-rows", type=int, choices=(1, 2, 4, 8), help="in place of each case's best")
    parser.add_argument("--trl-attention", choices=("eager", "sdpa"), default="eager", help="eager is faster on a CPU")
    parser.add_argument("--trl-compile", action="store_true", help="compile each of TRL's layers, which needs g++")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}")
    if not (test_data := os.environ.get("TUNING_SDK_TEST_DATA")):
        parser.error("set TUNING_SDK_TEST_DATA to the folder that has datasets/")
    ModelFiles(arguments.model).folder()  # the download is no part of either's start
    print("Each cell is ours / TRL's.\n")
    print("| Data | Tokens a second | Ratio | Range | Target | First loss | Last loss | Peak MiB | Seconds to step 1 |")
    print("|---|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(OMP_NUM_THREADS=str(arguments.threads), TUNING_SDK_HOME=scratch)
        for name in arguments.cases or CASES:
            case, data = CASES[name], Path(scratch, f"{name}.jsonl")
            steps = arguments.steps or case.steps
            rows = chats(name, steps * BATCH_SIZE, Path(test_data, "datasets"))
            data.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in rows), encoding="utf-8")
            pairs = []
            for _ in range(arguments.rounds):
                ours, job = run_ours(arguments.model, data, steps)
                trl = run_trl(
                    arguments.model,
                    examples=JobFolder(job.output_dir).train_data.uri,
                    steps=steps,
                    dtype=job.plan.pipeline_parameters["dtype"],
                    rows=arguments.trl_rows or case.trl_rows,
                    attention=arguments.trl_attention,
                    compile=arguments.trl_compile,
                )
                pairs.append((trl.seconds / ours.seconds, ours, trl))
            tokens = job.metrics().tokens[1:].sum()
            pairs.sort(key=lambda pair: pair[0])
            ratio, ours, trl = pairs[(len(pairs) - 1) // 2]
            print(
                f"| {name} | {tokens / ours.seconds:,.0f} / {tokens / trl.seconds:,.0f} "
                f"| {ratio:.2f} | {pairs[0][0]:.2f} to {pairs[-1][0]:.2f} | {case.target} "
                f"| {ours.losses[0]:.3f} / {trl.losses[0]:.3f} | {ours.losses[-1]:.3f} / {trl.losses[-1]:.3f} "
                f"| {ours.peak_bytes / 2**20:,.0f} / {trl.peak_bytes / 2**20:,.0f} "
                f"| {ours.first_step_seconds:.1f} / {trl.first_step_seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
