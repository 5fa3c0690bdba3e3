"""The time to plan a sweep of 576 trials, each case in a new process with an empty cache.

    TUNING_SDK_TEST_DATA=... python -m benchmarks.sweep_planning [--rounds 5]

The clock runs from the call of `sweep` to its return, so it includes reading and tokenising 2,000 rows and the imports
that this takes. In the second case no two trials can share a plan.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRIDS = {
    "2 kinds x 4 ranks x 3 batch sizes x 8 rates x 3 seeds": {
        "accelerator_type": ["GPU", "TPU"],
        "lora_rank": [4, 8, 16, 32],
        "batch_size": [4, 8, 16],
        "learning_rate": [n * 1e-4 for n in range(1, 9)],
        "seed": [0, 1, 2],
    },
    "2 kinds x 24 ranks x 4 batch sizes x 3 lengths": {
        "accelerator_type": ["GPU", "TPU"],
        "lora_rank": list(range(2, 50, 2)),
        "batch_size": [4, 8, 16, 32],
        "epochs": [1, 2, 3],
    },
}
PROGRAM = f"""
import json, sys, time
from tuning_sdk.language_models import TextGenerationModel
data, grid = sys.argv[1], json.loads(sys.argv[2])
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and str(arguments[0]) == data and opened.append(data))
model = TextGenerationModel.from_pretrained("{MODEL}")
wall, cpu = time.perf_counter(), time.process_time()
sweep = model.sweep(data, grid=grid, shards=8)
print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, len(opened), len(sweep.trials)]))
"""


def measure(data: Path, grid: dict) -> list[float]:
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"TUNING_SDK_HOME": home, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-c", PROGRAM, str(data), json.dumps(grid)]
        return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    data = Path(os.environ["TUNING_SDK_TEST_DATA"], "datasets/banking77_train.jsonl").absolute()
    print("| Grid | Trials | Seconds | CPU seconds | Times that the data is opened |\n|---|---|---|---|---|")
    for name, grid in GRIDS.items():
        wall, cpu, opened, trials = map(
            statistics.median, zip(*(measure(data, grid) for _ in range(rounds)), strict=True)
        )
        print(f"| {name} | {trials:.0f} | {wall:.2f} | {cpu:.2f} | {opened:.0f} |")


if __name__ == "__main__":
    main()
