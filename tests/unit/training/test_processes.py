"""The step on several processes, as replicas and as FSDP's shards, against the stock model in one."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.tiny_models import FAMILIES
from tests.unit.training import jobs
from tuning_sdk.training.torch.engine import TorchEngine

# Five examples leave some devices idle in the last round, and no weight's 322 rows divide by four.
SEQUENCES = jobs.random_sequences(5)
CASES = {
    **{f"{family} lora shard": (family, "lora", "shard") for family in [*FAMILIES, "gemma3"]},
    **{f"{family} full shard": (family, "full", "shard") for family in [*FAMILIES, "gemma3"]},
    "llama lora replicate": ("llama", "lora", "replicate"),
    "qwen3_moe full replicate": ("qwen3_moe", "full", "replicate"),
    "qwen2 qlora shard": ("qwen2", "qlora", "shard"),
    "gpt2 lora shard": ("gpt2", "lora", "shard"),
    "gpt2 full shard": ("gpt2", "full", "shard"),
}
SIXTEEN_BIT = {"bfloat16": 0.06, "float16": 0.008}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, tiny_model):
    """For each case: its parameters, its starting state, and the stock loss and gradients."""
    cases = {name: (*case, "float32") for name, case in CASES.items()}
    cases |= {dtype: ("llama", "full", "shard", dtype) for dtype in SIXTEEN_BIT}
    result = {}
    for name, (family, method, sharding, dtype) in cases.items():
        folder = tmp_path_factory.mktemp("job")
        model = (
            jobs.save_multimodal_gemma(folder / "base") if family == "gemma3" else tiny_model(family, vocab_size=322)
        )
        settings = {"method": method, "sharding": sharding, "dtype": dtype, "max_grad_norm": 1e9}
        parameters = jobs.parameters_for(
            folder, model, SEQUENCES, micro_batch_tokens=50, recomputed_layers=1, **settings
        )
        start = jobs.perturbed_state(TorchEngine(parameters))
        save_file(start, folder / "start.safetensors")
        result[name] = parameters, start, jobs.stock_step(parameters, start, SEQUENCES)
    return result


@pytest.fixture(scope="module", params=[2, 4])
def finished(request, prepared):
    folders = [Path(parameters.output_dir) for parameters, *_ in prepared.values()]
    for folder, (parameters, *_) in zip(folders, prepared.values(), strict=True):
        text = parameters.model_copy(update={"device_count": request.param}).model_dump_json()
        (folder / "parameters.json").write_text(text)
    command = [sys.executable, "-m", "tests.unit.training.across_processes", str(request.param), *folders]
    subprocess.run(command, check=True, cwd=request.config.rootpath, timeout=900)
    ends = (load_file(folder / "end.safetensors") for folder in folders)
    return request.param, {name: {key: value.clone() for key, value in next(ends).items()} for name in prepared}


@pytest.mark.parametrize("case", [*CASES, *SIXTEEN_BIT])
def test_loss_and_gradients_match_the_stock_model(prepared, finished, case):
    (parameters, _, (loss, gradients)), end = prepared[case], finished[1][case]
    tolerance, labels = SIXTEEN_BIT.get(case, 1e-5), sum(row.trained.sum() for row in SEQUENCES)
    before, step_loss, norm, after, _ = end["figures"].tolist()
    assert [before / labels, step_loss] == pytest.approx([loss, loss], abs=tolerance)
    assert jobs.relative_error(jobs.first_gradients(end), gradients) < tolerance
    assert norm == pytest.approx(sum(float(part.square().sum()) for part in gradients.values()) ** 0.5, rel=tolerance)
    # The update has reached the weights that the next pass gathers.
    updated, _ = jobs.stock_model(parameters, {name: end[name] for name in gradients})
    assert after / labels == pytest.approx(jobs.stock_loss(updated, SEQUENCES).item(), abs=tolerance)
    assert after < before


@pytest.mark.parametrize("case", ["llama full shard", "mixtral lora shard"])
def test_a_device_holds_only_its_share_between_steps(prepared, finished, case):
    devices, ends = finished
    whole = (Path(prepared[case][0].large_model_reference) / "model.safetensors").stat().st_size
    assert ends[case]["figures"][-1] == pytest.approx(whole / devices, rel=0.05)
