"""What every model can do on this machine: answer prompts, chat, be evaluated and be exported."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack

from tuning_sdk.errors import InvalidRequestError
from tuning_sdk.generation import (
    ChatMessage,
    GenerationConfig,
    GenerationOptions,
    InputOutputTextPair,
    TextGenerationResponse,
)
from tuning_sdk.inference.predictor import Predictor
from tuning_sdk.inference.prompts import Messages, Prompt, as_messages, chat_prompts, middle_prompt, opening_messages
from tuning_sdk.language_models.chat import ChatSession
from tuning_sdk.language_models.pretrained import PretrainedModel

Settings = GenerationConfig | Mapping[str, Any] | None


class RunnableModel(PretrainedModel):
    """Each object loads its own weights on first use, and keeps them until it is deleted."""

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.files)

    def predict_batch(
        self,
        prompts: Iterable[str | Messages],
        *,
        context: str | None = None,
        examples: Sequence[InputOutputTextPair] | None = None,
        generation_config: Settings = None,
        **options: Unpack[GenerationOptions],
    ) -> list[TextGenerationResponse]:
        """Answer many prompts, in their order. Much faster than a loop, and the batch size chooses itself."""
        config = GenerationConfig.of(generation_config, options)
        if (
            isinstance(prompts, str | bytes | Mapping)
            or hasattr(prompts, "columns")
            or not isinstance(prompts, Iterable)
        ):
            raise InvalidRequestError(
                f"prompts should be a list or a column of prompts, not a {type(prompts).__name__}."
            )
        opening = opening_messages(context, examples)
        conversations = [as_messages(prompt, opening, f"prompts[{index}]") for index, prompt in enumerate(prompts)]
        return self._predictor.answer(chat_prompts(self._predictor.chat_format, conversations), config)

    def start_chat(
        self,
        *,
        context: str | None = None,
        examples: Sequence[InputOutputTextPair] | None = None,
        message_history: Sequence[ChatMessage] | None = None,
        generation_config: Settings = None,
        **options: Unpack[GenerationOptions],
    ) -> ChatSession:
        """Start a conversation. The generation settings hold for each message that does not set its own."""
        config = GenerationConfig.of(generation_config, options)
        return ChatSession(self._predictor, opening_messages(context, examples), message_history or (), config)

    def _chat_prompt(
        self, prompt: str | Messages, context: str | None, examples: Sequence[InputOutputTextPair] | None, name: str
    ) -> Prompt:
        messages = as_messages(prompt, opening_messages(context, examples), name)
        return chat_prompts(self._predictor.chat_format, [messages])[0]


class PromptedModel(RunnableModel):
    def predict(
        self,
        prompt: str | Messages,
        *,
        context: str | None = None,
        examples: Sequence[InputOutputTextPair] | None = None,
        generation_config: Settings = None,
        **options: Unpack[GenerationOptions],
    ) -> TextGenerationResponse:
        """Answer a text, or a list of messages.

        `context` is the system text; a tuned model's `default_context` stands in for it. `options` are the settings
        of `GenerationConfig`, laid over `generation_config`.
        """
        config = GenerationConfig.of(generation_config, options)
        return self._predictor.answer([self._chat_prompt(prompt, context, examples, "prompt")], config)[0]

    def predict_streaming(
        self,
        prompt: str | Messages,
        *,
        context: str | None = None,
        examples: Sequence[InputOutputTextPair] | None = None,
        generation_config: Settings = None,
        **options: Unpack[GenerationOptions],
    ) -> Iterator[TextGenerationResponse]:
        """Give the answer of `predict` piece by piece."""
        config = GenerationConfig.of(generation_config, options)
        return self._predictor.stream(self._chat_prompt(prompt, context, examples, "prompt"), config)


class CodeModel(RunnableModel):
    def predict(
        self,
        prefix: str,
        suffix: str | None = None,
        *,
        context: str | None = None,
        generation_config: Settings = None,
        **options: Unpack[GenerationOptions],
    ) -> TextGenerationResponse:
        """Answer `prefix` as in tuning; or, given a `suffix`, write the code that belongs between the two."""
        config = GenerationConfig.of(generation_config, options)
        return self._predictor.answer([self._code_prompt(prefix, suffix, context)], config)[0]

    def predict_streaming(
        self,
        prefix: str,
        suffix: str | None = None,
        *,
        context: str | None = None,
        generation_config: Settings = None,
        **options: Unpack[GenerationOptions],
    ) -> Iterator[TextGenerationResponse]:
        """Give the answer of `predict` piece by piece."""
        config = GenerationConfig.of(generation_config, options)
        return self._predictor.stream(self._code_prompt(prefix, suffix, context), config)

    def _code_prompt(self, prefix: str, suffix: str | None, context: str | None) -> Prompt:
        if suffix is None or suffix == "":
            return self._chat_prompt(prefix, context, None, "prefix")
        if context:
            raise InvalidRequestError("Filling in the middle has no place for a context. Put it in the prefix.")
        return middle_prompt(self._predictor.chat_format, prefix, suffix)
