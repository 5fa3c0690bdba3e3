"""Against the real Vertex AI, at your own cost. docs/vertex.md says how to turn it on."""

import os

import pytest

import tuning_sdk
from tuning_sdk.backends.vertex.ledger import Ledger
from tuning_sdk.language_models import TextGenerationModel

PROJECT = os.environ.get("TUNING_SDK_TEST_PROJECT")
LIMIT_USD = 3.0
ROWS = [{"input_text": f"What is code {n}?", "output_text": "Classified."} for n in range(32)]

pytestmark = [
    pytest.mark.hub,
    pytest.mark.slow,
    pytest.mark.skipif(not PROJECT, reason="TUNING_SDK_TEST_PROJECT is not set"),
]


@pytest.mark.parametrize("accelerator_type", ["GPU", "TPU"])
def test_a_job_tunes_on_the_real_service(accelerator_type):
    tuning_sdk.init(project=PROJECT, staging_bucket=os.environ["TUNING_SDK_TEST_BUCKET"])
    model = TextGenerationModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    job = model.tune_model(ROWS, accelerator_type=accelerator_type, train_steps=30, max_cost_usd=LIMIT_USD)
    try:
        tuned = job.get_tuned_model(timeout=3 * 3600)
    finally:
        job.cancel()
    assert tuned.predict("What is code 99?", temperature=0).text == "Classified."
    assert any(name.endswith(job.id) for name in model.list_tuned_model_names())
    assert 0 < Ledger.read(job.folder).cost_usd <= LIMIT_USD
