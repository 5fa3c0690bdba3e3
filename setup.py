"""Package layout. Metadata and dependencies are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["tuning_sdk", "tuning_sdk.*"]), "tuning_sdk.pipeline_templates"],
    package_dir={"tuning_sdk": "tuning_sdk", "tuning_sdk.pipeline_templates": "pipeline_templates"},
    package_data={"": ["py.typed", "*.csv", "*.json", "*.yaml", "*.jinja", "catalog/*", "requirements/*"]},
)
