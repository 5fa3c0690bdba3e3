"""How close a job's planned time comes to its real one, before and after one calibrating sweep.

    TUNING_SDK_TEST_DATA=... python -m benchmarks.sweep_calibration [--shards 1]

The sweep tunes SmolLM2-135M on Banking77 at two batch sizes. The jobs that follow differ from both trials in their
rank, batch size and steps, and the second in its data too. Real time runs from `tune_model`'s return to the job's end.
It takes under three minutes, and means something only on a machine that is doing nothing else.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

from tuning_sdk.language_models import TextGenerationModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRIALS = {"small": {"batch_size": 4, "train_steps": 30}, "large": {"batch_size": 24, "train_steps": 10}}
JOBS = [
    ("banking77_train.jsonl", {"lora_rank": 32, "batch_size": 12, "train_steps": 50}),
    ("gsm8k_train.jsonl", {"lora_rank": 8, "batch_size": 6, "train_steps": 12}),
]
PATIENCE_SECONDS = 1800


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, default=1)
    shards, datasets = parser.parse_args().shards, Path(os.environ["TUNING_SDK_TEST_DATA"], "datasets")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as home:
        os.environ["TUNING_SDK_HOME"] = home
        os.environ.pop("TUNING_SDK_REGISTRY", None)
        model = TextGenerationModel.from_pretrained(MODEL)
        before = [model.plan_tuning(datasets / data, **arguments).duration_seconds for data, arguments in JOBS]
        print(f"Load average at the start: {os.getloadavg()[0]:.1f}")
        sweep = model.sweep(datasets / "banking77_train.jsonl", variants=TRIALS, shards=shards)
        try:
            sweep.run().wait(PATIENCE_SECONDS, progress=False).save_measurements()
        finally:
            sweep.cancel()
        print("| Job | Real | Planned before | Planned after | Error after |\n|---|---|---|---|---|")
        for (data, arguments), uncalibrated in zip(JOBS, before, strict=True):
            job, started = model.tune_model(datasets / data, **arguments), time.monotonic()
            try:
                job.wait(PATIENCE_SECONDS, progress=False)
            finally:
                job.cancel()
            real, planned = time.monotonic() - started, job.plan.duration_seconds
            name = ", ".join([data, *(f"{key}={value}" for key, value in arguments.items())])
            print(f"| {name} | {real:.1f} s | {uncalibrated:.1f} s | {planned:.1f} s | {planned / real - 1:+.0%} |")


if __name__ == "__main__":
    main()
