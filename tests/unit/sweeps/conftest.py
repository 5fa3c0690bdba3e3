import pytest

from tests.unit.planning.test_local import gpus  # noqa: F401
from tests.unit.vertex.conftest import paper_model, rows, short_pauses  # noqa: F401
from tuning_sdk.language_models import TextGenerationModel


@pytest.fixture
def model(paper_model):  # noqa: F811
    """A model of Llama 1B's size that can be planned for and submitted."""
    return TextGenerationModel.from_pretrained(paper_model())
