"""The four model classes. Each takes any open causal language model, and each can predict and chat."""

from tuning_sdk.language_models.predicting import CodeModel, PromptedModel
from tuning_sdk.language_models.serving import ServableModel
from tuning_sdk.language_models.sweeping import SweepableModel
from tuning_sdk.language_models.tuning import TunableModel


class TextGenerationModel(TunableModel, PromptedModel, ServableModel, SweepableModel):
    """A model that answers a prompt: `predict("...").text`."""


class ChatModel(TunableModel, PromptedModel, ServableModel, SweepableModel):
    """A model that holds a conversation: `start_chat().send_message("...").text`."""


class CodeGenerationModel(TunableModel, CodeModel, ServableModel, SweepableModel):
    """A model that writes code from a description, or between a prefix and a suffix."""


class CodeChatModel(TunableModel, PromptedModel, ServableModel, SweepableModel):
    """A model that holds a conversation about code."""
