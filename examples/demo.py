"""Quote an 8B job on a GPU and on a TPU, then really tune a small model on this machine."""

from pathlib import Path

from tuning_sdk.cli import main as command_line
from tuning_sdk.language_models import TextGenerationModel

HERE = Path(__file__).parent
QUESTIONS = ["It's freezing in the study.", "Please stop that song in the kitchen.", "The garage is so dark."]

for accelerator_type in ("GPU", "TPU"):
    print(f"\n=== The {accelerator_type} plan for an 8B model ===\n", flush=True)
    options = f"--accelerator-type {accelerator_type} --max-context-length 2048 --train-steps 1000"
    command_line(["plan", str(HERE / "8b-config"), *options.split()], standalone_mode=False)

print("\n=== Tuning SmolLM2-135M-Instruct to turn requests into commands ===\n", flush=True)
model = TextGenerationModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
job = model.tune_model(HERE / "home_train.jsonl", epochs=4)
tuned = job.get_tuned_model()

for question in QUESTIONS:
    print(f"\n{question}")
    print(f"  before: {model.predict(question, max_output_tokens=16).text!r}")
    print(f"  after:  {tuned.predict(question, max_output_tokens=16).text!r}")
print(f"\nThe adapter is in {job.output_dir}/model")
