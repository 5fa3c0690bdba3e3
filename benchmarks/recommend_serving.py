"""Time `recommend_serving` on every config in a folder, from the config's content to the report.

python benchmarks/recommend_serving.py "$TUNING_SDK_TEST_DATA/configs"
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tuning_sdk.language_models import TextGenerationModel

LOADS = {
    "any context": {},
    "2k tokens, 32 requests": {"max_context_length": 2048, "concurrency": 32},
    "nothing fits": {"max_context_length": 2048, "concurrency": 65536, "accelerator_type": "GPU"},
}
ROUNDS = 5


def milliseconds(folder, load):
    model = TextGenerationModel.from_pretrained(folder)  # a new object, which has not worked out its shape
    start = time.process_time()
    model.recommend_serving(**load)
    return (time.process_time() - start) * 1000


def main(configs):
    with tempfile.TemporaryDirectory() as scratch:
        folders = []
        for path in sorted(configs.glob("*.json")):
            folders.append(Path(scratch, path.stem))
            folders[-1].mkdir()
            (folders[-1] / "config.json").write_bytes(path.read_bytes())
        print(f"First call in a process, with its imports and the catalog: {milliseconds(folders[0], {}):.0f} ms")
        for name, load in LOADS.items():
            times = {f.name: statistics.median(milliseconds(f, load) for _ in range(ROUNDS)) for f in folders}
            slowest = max(times, key=times.get)
            median = statistics.median(times.values())
            print(
                f"{name}: median {median:.1f} ms of CPU over {len(times)} models, most {times[slowest]:.1f} ({slowest})"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
