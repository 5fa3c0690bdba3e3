"""Freeze what this version stores, as a new folder: `python -m tests.stored.write format-2`."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests import tiny_models
from tuning_sdk.language_models import TextGenerationModel, TuningEvaluationSpec

ROWS = [{"input_text": "ping", "output_text": "pong"}, {"input_text": "hot", "output_text": "cold"}]
PLACE = b"@STORED@"  # stands for the folder's own path
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}


def copy(source, target, old, new):
    """Copy a folder, with one path in place of another."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("cache", "*.log", "*.lock"))
    for file in (path for path in target.rglob("*") if path.suffix in (".json", ".jsonl", ".yaml", ".md")):
        file.write_bytes(file.read_bytes().replace(old, new))


def fill(home):
    os.environ["TUNING_SDK_HOME"] = str(home)
    model = TextGenerationModel.from_pretrained(tiny_models.save(home / "base", initializer_range=0.5, **SMALL))
    shared = {"lora_rank": 4, "learning_rate": 0.03, "default_context": "Be brief."}
    shared |= {"pipeline_parameters": {"dtype": "float32"}}
    spec = TuningEvaluationSpec(evaluation_data=ROWS, evaluation_interval=20, enable_checkpoint_selection=True)
    job = model.tune_model(ROWS, train_steps=200, tuning_evaluation_spec=spec, **shared)
    while len(job.folder.read_metrics()) < 30:
        time.sleep(0.01)
    job.cancel()
    assert job.state == "cancelled"
    sweep = model.sweep(ROWS, grid={"method": ["lora", "full"]}, train_steps=80, **shared)
    sweep.run().wait().save_measurements()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch))
        copy(scratch, Path(__file__).with_name(sys.argv[1]), os.fsencode(scratch), PLACE)
