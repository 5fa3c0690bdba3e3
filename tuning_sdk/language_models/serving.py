"""Sizing a serving machine for a model, and deploying it."""

from tuning_sdk.language_models.pretrained import PretrainedModel


class ServableModel(PretrainedModel):
    """A model that can be put behind an OpenAI-compatible server."""
