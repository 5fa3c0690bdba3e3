"""Where the compiled KFP template lies."""

from pathlib import Path

from tuning_sdk import pipeline_templates

TEMPLATE_PATH = Path(pipeline_templates.__file__).with_name("tuning_pipeline.yaml")
