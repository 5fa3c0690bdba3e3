"""Check the trainer on a CUDA machine: gradients, speed and memory. From the root of a checkout:

    python -m benchmarks.gpu_check [--sizes 1B 8B]

It needs torch, transformers, peft and the SDK's small dependencies; neither kfp, Google's packages nor a download.
TRL, Liger and QLoRA are included where their packages are installed. `--cpu` tries the script itself on a tiny model.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from tests import tiny_models
from tests.unit.training import jobs
from tuning_sdk.architectures.families import family_of
from tuning_sdk.datasets.examples import TokenSequence
from tuning_sdk.model_loading import import_bitsandbytes
from tuning_sdk.pipeline.parameters import PipelineParameters
from tuning_sdk.planning import estimate_memory
from tuning_sdk.training.environment import restart_with_defaults
from tuning_sdk.training.torch.engine import TorchEngine
from tuning_sdk.training.torch.tracing import distinct_sequences

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES = {
    "tiny": {"model_type": "llama", **tiny_models.DIMENSIONS},
    "1B": LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
# The relative error allowed in a gradient. A GPU's float32 kernels add in another order than the CPU's reference.
TOLERANCES = {"float32": 5e-5, "float16": 0.01, "bfloat16": 0.08}
MOST_MEMORY_ERROR = 0.05
EXAMPLES_PER_STEP = 16
WARM_UP_STEPS = 2

Steps = list[list[TokenSequence]]


class Check:
    def __init__(self, on_gpu: bool, scratch: Path) -> None:
        self.on_gpu, self.scratch = on_gpu, scratch
        self.device = "cuda" if on_gpu else "cpu"
        self.dtype = "float16" if on_gpu and torch.cuda.get_device_capability() < (8, 0) else "bfloat16"
        self.settings = {"accelerator_type": "GPU" if on_gpu else ""}
        self.tokens = 4096 if on_gpu else 1024
        self.failures = 0

    def report(self, passed: bool, line: str) -> None:
        self.failures += not passed
        print(f"{'ok  ' if passed else 'FAIL'} {line}", flush=True)

    def gradients(self, family: str, method: str, dtype: str) -> None:
        torch._dynamo.reset()  # each family has its own kernel, and torch compiles only so many for one function
        sequences, model = jobs.random_sequences(longest=200), tiny_models.save(self.scratch / family, family)
        settings = self.settings | {"method": method, "dtype": dtype, "max_grad_norm": 1e9, "recomputed_layers": 1}
        parameters = jobs.parameters_for(self.scratch / "job", model, **settings)
        engine = TorchEngine(parameters)
        start = jobs.perturbed_state(engine)
        engine.restore(start, optimizer=True)
        loss = engine.train_step(sequences, 1, 1e-3).loss
        stock_loss, stock_gradients = jobs.stock_step(parameters, start, sequences)
        error = jobs.relative_error(jobs.first_gradients(dict(engine.state(optimizer=True))), stock_gradients)
        line = f"{family} {method} {dtype}: loss off by {abs(loss - stock_loss):.1e}, gradient by {error:.1e}"
        self.report(max(error, abs(loss - stock_loss)) < TOLERANCES[dtype], line)

    def clean_device(self) -> None:
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def engine(self, config: dict, method: str, recomputed: int) -> TorchEngine:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "config.json").write_text(json.dumps(config))
        parameters = PipelineParameters(
            output_dir=str(folder),
            large_model_reference=str(folder),
            method=method,
            dtype=self.dtype,
            micro_batch_tokens=self.tokens,
            recomputed_layers=recomputed,
            **self.settings,
        )
        with patch("tuning_sdk.training.torch.engine.StoredWeights", RandomWeights):
            return TorchEngine(parameters)

    def estimate(self, config: dict, method: str, recomputed: int):
        """Return the estimate, or `None` if it does not fit."""
        estimate = estimate_memory(
            config,
            max_context_length=self.tokens // 4,
            micro_batch_size=4,
            method=method,
            recomputed_layers=recomputed,
            dtype=self.dtype,
            accelerator_type="GPU" if self.on_gpu else None,
        )
        return None if self.on_gpu and estimate.required_bytes > torch.cuda.mem_get_info()[1] else estimate

    def memory(self, size: str, method: str, recomputed: int) -> None:
        label = f"{size} {method}, {recomputed} layers recomputed"
        if (estimate := self.estimate(SIZES[size], method, recomputed)) is None:
            print(f"     {label}: estimated not to fit")
            return
        self.clean_device()
        engine = self.engine(SIZES[size], method, recomputed)
        for step in (1, 2):
            engine.train_step(distinct_sequences([self.tokens // 4] * 8), step, 1e-5)
        measured = engine.measure()
        line = f"{label}: in all {gib(measured.required_bytes)} against {gib(estimate.required_bytes)} estimated"
        if measured.peak_bytes is None:
            print(f"     {line}")
            return
        error = estimate.peak_bytes / measured.peak_bytes - 1
        line += f"; tensors {gib(measured.peak_bytes)} against {gib(estimate.peak_bytes)} ({error:+.1%})"
        self.report(abs(error) < MOST_MEMORY_ERROR and not measured.estimate_missed, line)

    def speed(self, size: str, steps: Steps) -> None:
        config = SIZES[size]
        layers = config["num_hidden_layers"]
        recomputed = next((count for count in range(layers + 1) if self.estimate(config, "lora", count)), None)
        if recomputed is None:
            print(f"     {size}: estimated not to fit")
            return
        ours = self.rate(lambda tick: self.run_ours(config, recomputed, steps, tick), steps)
        print(f"     {size} tuning_sdk: {ours:,.0f} tokens a second")
        peers = {"transformers + peft": (self.run_stock, False)}
        if find_spec("trl"):
            peers["TRL"] = (self.run_trl, False)
        if find_spec("liger_kernel") and self.on_gpu:  # last, since it patches transformers for good
            peers["transformers + peft + Liger"] = (self.run_stock, True)
        for name, (run, liger) in peers.items():
            rates = {}
            for rows, recompute in [(4, False), (8, False), (1, False), (8, True)]:

                def train(tick, run=run, liger=liger, rows=rows, recompute=recompute):
                    run(self.stock_model(config, recompute, liger), rows, steps, tick)

                try:
                    rates[f"{rows} rows a pass{', recomputing' if recompute else ''}"] = self.rate(train, steps)
                except torch.OutOfMemoryError:
                    continue
            if best := max(rates, key=rates.get, default=None):
                print(f"     {size} {name} ({best}): {rates[best]:,.0f}; ours is {ours / rates[best]:.2f}x", flush=True)
            else:
                print(f"     {size} {name}: out of memory")

    def rate(self, train: Callable[[Callable[[], None]], None], steps: Steps) -> float:
        ends = []

        def tick() -> None:
            if self.on_gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

        self.clean_device()
        train(tick)
        return sum(len(ids) for step in steps[WARM_UP_STEPS:] for ids, _ in step) / (ends[-1] - ends[WARM_UP_STEPS - 1])

    def run_ours(self, config: dict, recomputed: int, steps: Steps, tick: Callable[[], None]) -> None:
        engine = self.engine(config, "lora", recomputed)
        for number, sequences in enumerate(steps, 1):
            engine.train_step(sequences, number, 1e-4)
            tick()

    def stock_model(self, config: dict, recompute: bool, liger: bool):
        import peft

        if liger:
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama()
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**config, use_cache=False), dtype=getattr(torch, self.dtype)
            )
        if recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        targets = list(family_of("llama").lora_targets)
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM")).train()

    def run_stock(self, model, rows: int, steps: Steps, tick: Callable[[], None]) -> None:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
        for sequences in steps:
            examples = sorted(map(labelled, sequences), key=lambda example: len(example["input_ids"]))
            for start in range(0, len(examples), rows):
                batch = {
                    name: torch.nn.utils.rnn.pad_sequence(
                        [torch.tensor(example[name]) for example in examples[start : start + rows]], True, filler
                    ).to(self.device)
                    for name, filler in (("input_ids", 0), ("labels", -100))
                }
                with torch.autocast(self.device, getattr(torch, self.dtype)):
                    loss = model(**batch).loss
                loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            tick()

    def run_trl(self, model, rows: int, steps: Steps, tick: Callable[[], None]) -> None:
        import datasets
        import trl

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_: object, **__: object) -> None:
                tick()

        arguments = trl.SFTConfig(
            output_dir=str(self.scratch / "trl"),
            use_cpu=not self.on_gpu,
            bf16=self.dtype == "bfloat16",
            fp16=self.dtype == "float16",
            activation_checkpointing=model.is_gradient_checkpointing,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=EXAMPLES_PER_STEP // rows,
            train_sampling_strategy="sequential",
            max_length=None,
            num_train_epochs=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(
            model,
            args=arguments,
            train_dataset=datasets.Dataset.from_list([labelled(sequence) for step in steps for sequence in step]),
            processing_class=transformers.AutoTokenizer.from_pretrained(tiny_models.save_tokenizer(self.scratch / "t")),
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


class RandomWeights(dict):
    def __init__(self, _files: object, model: torch.nn.Module) -> None:
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def __missing__(self, name: str) -> torch.Tensor:
        shape = self.shapes[name]
        return torch.ones(shape) if len(shape) == 1 else torch.empty(shape).uniform_(-0.035, 0.035)


def labelled(sequence: TokenSequence) -> dict[str, list[int]]:
    return {"input_ids": sequence.ids.tolist(), "labels": np.where(sequence.trained, sequence.ids, -100).tolist()}


def random_steps(count: int, longest: int) -> Steps:
    """Examples with a chat template's 24 shared tokens, and answers in their second half."""
    random = np.random.default_rng(0)

    def example() -> TokenSequence:
        ids = np.r_[np.arange(24), random.integers(3, 259, random.integers(longest // 8, longest))].astype(np.int32)
        return TokenSequence(ids, np.arange(len(ids)) >= len(ids) // 2)

    return [[example() for _ in range(EXAMPLES_PER_STEP)] for _ in range(count)]


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["1B", "8B"])
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.cpu or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no CUDA device")
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    methods = ["lora", "full"]
    if find_spec("bitsandbytes"):
        import_bitsandbytes()
        methods.append("qlora")
    sizes = ["tiny"] if arguments.cpu else arguments.sizes
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(not arguments.cpu, Path(scratch))
        device = "a CPU" if arguments.cpu else torch.cuda.get_device_name()
        print(f"On {device}, with torch {torch.__version__} and transformers {transformers.__version__}.")
        print("\nAgainst the stock model in float32, one example at a time:")
        for family in tiny_models.FAMILIES:
            check.gradients(family, "lora", "float32")
        for method in methods:
            check.gradients("qwen3", method, "float32" if method == "qlora" else check.dtype)
        print(f"\nMemory with {check.tokens} tokens a pass:")
        torch._dynamo.reset()
        for size in sizes:
            for method in methods:
                for recomputed in (0, SIZES[size]["num_hidden_layers"]):
                    check.memory(size, method, recomputed)
        print(f"\nSpeed of LoRA in {check.dtype}, against each peer at the best of four layouts:")
        for size in sizes:
            check.speed(size, random_steps(3, 64) if arguments.cpu else random_steps(6, 1024))
    sys.exit(f"{check.failures} checks failed." if check.failures else 0)


if __name__ == "__main__":
    restart_with_defaults()
    main()
