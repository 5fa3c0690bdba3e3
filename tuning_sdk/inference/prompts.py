"""From what a caller passes to the messages or tokens that the model reads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tuning_sdk.errors import InvalidRequestError
from tuning_sdk.generation import InputOutputTextPair

if TYPE_CHECKING:
    from tuning_sdk.datasets import ChatFormat

Messages = Sequence[Any]  # dicts with a role and content, or the Messages of a Conversation

_ROLE_OF_AUTHOR = {"user": "user", "bot": "assistant", "assistant": "assistant", "model": "assistant"}
# Each family's layout for filling in the middle: marker tokens around the prefix (0) and the suffix (1).
_MIDDLE_LAYOUTS: tuple[tuple[str | int, ...], ...] = (
    ("<|fim_prefix|>", 0, "<|fim_suffix|>", 1, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", 0, "<fim_suffix>", 1, "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", 0, "<｜fim▁hole｜>", 1, "<｜fim▁end｜>"),  # DeepSeek-Coder
    ("[SUFFIX]", 1, "[PREFIX]", 0),  # Codestral
)
_MIDDLE_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


@dataclass(frozen=True)
class Prompt:
    """`text` is what `return_full_text` puts before the reply."""

    ids: Sequence[int]
    text: str
    end_tokens: frozenset[int]


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} should be text; got {value!r:.80}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} is not valid Unicode at character {error.start + 1}.") from None
    return value


def opening_messages(context: str | None, examples: Iterable[InputOutputTextPair] | None) -> list[dict[str, str]]:
    """Return the system text and the worked examples, as the turns before the first real one."""
    messages = [{"role": "system", "content": checked_text("context", context)}] if context not in (None, "") else []
    for index, example in enumerate(examples or ()):
        for role, field in (("user", "input_text"), ("assistant", "output_text")):
            messages.append({"role": role, "content": _field(example, field, f"examples[{index}]")})
    return messages


def history_messages(history: Iterable[Any]) -> list[dict[str, str]]:
    messages = []
    for index, message in enumerate(history):
        name = f"message_history[{index}]"
        if (role := _ROLE_OF_AUTHOR.get((author := _field(message, "author", name)).lower())) is None:
            raise InvalidRequestError(f'{name}.author should be "user" or "bot"; got {author!r:.80}.')
        messages.append({"role": role, "content": _field(message, "content", name)})
    return messages


def as_messages(prompt: str | Messages, opening: Messages, name: str = "prompt") -> list[Any]:
    """Return the whole conversation. A prompt's own system text takes the place of the opening's."""
    if isinstance(prompt, str) or not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        if not checked_text(name, prompt).strip():
            raise InvalidRequestError(f"{name} is empty.")
        return [*opening, {"role": "user", "content": prompt}]
    if not prompt or any(isinstance(message, str) for message in prompt):
        raise InvalidRequestError(
            f"{name} should be text, or a list of messages with a role and content. For many prompts use predict_batch."
        )
    roles = [_field(message, "role", f"{name}[{index}]") for index, message in enumerate(prompt)]
    if roles[-1] not in ("user", "tool"):
        raise InvalidRequestError(f'{name} ends with a message from "{roles[-1]}"; the last should be from "user".')
    if roles[0] == "system":
        return [prompt[0], *(message for message in opening if message["role"] != "system"), *prompt[1:]]
    return [*opening, *prompt]


def chat_prompts(chat_format: "ChatFormat", conversations: Sequence[Messages]) -> list[Prompt]:
    end_tokens = frozenset(chat_format.stop_token_ids)
    return [
        Prompt(ids, str(_get(messages[-1], "content") or ""), end_tokens)
        for messages, ids in zip(conversations, chat_format.prompt_ids_batch(conversations), strict=True)
    ]


def middle_prompt(chat_format: "ChatFormat", prefix: str, suffix: str) -> Prompt:
    """Ask for the code between `prefix` and `suffix`, in the layout that the model was pretrained on."""
    tokenizer, code = chat_format.tokenizer, (checked_text("prefix", prefix), checked_text("suffix", suffix))
    for layout in _MIDDLE_LAYOUTS:
        markers = [part for part in layout if isinstance(part, str)]
        if all(tokenizer.token_to_id(marker) is not None for marker in markers):
            text = "".join(part if isinstance(part, str) else code[part] for part in layout)
            ends = {tokenizer.token_to_id(token) for token in (*markers, *_MIDDLE_ENDS)} - {None}
            return Prompt(tokenizer.encode(text).ids, prefix, frozenset({*ends, *chat_format.stop_token_ids}))
    raise InvalidRequestError(
        "This model's tokenizer has no fill-in-the-middle tokens, so it can't use a suffix. "
        "Leave the suffix out, or use a code model such as Qwen/Qwen2.5-Coder-1.5B."
    )


def _get(item: object, field: str) -> object:
    return item.get(field) if isinstance(item, Mapping) else getattr(item, field, None)


def _field(item: object, field: str, name: str) -> str:
    return checked_text(f"{name}.{field}", _get(item, field))
