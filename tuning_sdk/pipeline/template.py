"""Where the compiled KFP template lies."""

from importlib import resources
from pathlib import Path

TEMPLATE_PATH = Path(str(resources.files("tuning_sdk.pipeline_templates")), "tuning_pipeline.yaml")
