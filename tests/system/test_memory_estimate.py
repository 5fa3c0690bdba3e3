import sys

import pytest

from tuning_sdk.language_models import TextGenerationModel

ROWS = [{"input_text": f"Count to {number}. " * 4, "output_text": "1 2 3 " * (number % 9 + 1)} for number in range(32)]


@pytest.mark.skipif(sys.platform != "linux", reason="the runtime's size was measured on Linux")
def test_a_cpu_job_stays_within_its_estimate_and_close_to_it(tiny_model):
    import torch

    if torch.version.cuda:
        pytest.skip("a CUDA build of torch loads libraries of its own")
    folder = tiny_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=4, vocab_size=16000)
    job = TextGenerationModel.from_pretrained(folder).tune_model(
        ROWS, method="full", train_steps=3, backend="local", pipeline_parameters={"dtype": "float32"}
    )
    job.wait()
    assert 1 <= job.plan.memory.required_bytes / job.status.measured.required_bytes <= 1.2


def test_rows_of_one_length_are_not_charged_for_kernels_that_they_never_build(tiny_model):
    model = TextGenerationModel.from_pretrained(tiny_model())
    even = [{"input_text": f"{number:03}" * 9, "output_text": "yes"} for number in range(64)]
    settings = {"train_steps": 1000, "pipeline_parameters": {"dtype": "bfloat16"}}
    few, many = (model.plan_tuning(rows, **settings).memory.required_bytes for rows in (even, ROWS))
    assert many - few > 100 * 2**20
