"""From what a caller passes to the tokens that the model reads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tuning_sdk.datasets.faults import RowError
from tuning_sdk.datasets.messages import Turn, read_messages
from tuning_sdk.errors import InvalidRequestError

if TYPE_CHECKING:
    from tuning_sdk.datasets import ChatFormat, Conversation

# The user's text, messages that end with the user's, or a row from `read_prompts`, which may also have tools.
PromptInput: TypeAlias = "str | Sequence[Any] | Conversation"

# Each family's layout for filling in the middle: marker tokens around the prefix (0) and the suffix (1).
_MIDDLE_LAYOUTS: tuple[tuple[str | int, ...], ...] = (
    ("<|fim_prefix|>", 0, "<|fim_suffix|>", 1, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", 0, "<fim_suffix>", 1, "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", 0, "<｜fim▁hole｜>", 1, "<｜fim▁end｜>"),  # DeepSeek-Coder
    ("[SUFFIX]", 1, "[PREFIX]", 0),  # Codestral
)
_MIDDLE_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


class Chat(NamedTuple):
    """A conversation that awaits an answer. Errors call it `name`."""

    name: str
    turns: list[Turn]
    tools: Sequence[Any] | None = None


@dataclass(frozen=True)
class Prompt:
    """`text` is what `return_full_text` puts before the reply, and `decode` gives the reply's text."""

    name: str
    ids: Sequence[int]
    text: str
    end_tokens: frozenset[int]
    decode: Callable[[Sequence[int]], str]


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} should be text; got {value!r:.80}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} is not valid Unicode at character {error.start + 1}.") from None
    return value


def opening_turns(context: str | None, examples: Iterable[Any] | None) -> list[Turn]:
    """Return the system text and the worked examples, as the turns before the first real one."""
    has_context = context is not None and checked_text("context", context).strip()
    turns: list[Turn] = [{"role": "system", "content": context}] if has_context else []
    for index, example in enumerate(examples or ()):
        for role, field in (("user", "input_text"), ("assistant", "output_text")):
            turns.append({"role": role, "content": _field(example, field, f"examples[{index}]")})
    return turns


def history_turns(history: Iterable[Any]) -> list[Turn]:
    messages = [
        {field: _field(message, field, f"message_history[{index}]") for field in ("author", "content")}
        for index, message in enumerate(history)
    ]
    return _read("message_history", messages)


def as_chat(prompt: PromptInput, opening: Sequence[Turn] = (), name: str = "The prompt") -> Chat:
    """Return the whole conversation. A prompt's own system text takes the place of the opening's."""
    messages = getattr(prompt, "messages", prompt)
    if not isinstance(messages, list | tuple):
        if not checked_text(name, messages).strip():
            raise InvalidRequestError(f"{name} is empty.")
        return Chat(name, [*opening, {"role": "user", "content": messages}])
    if any(isinstance(message, str) for message in messages):
        raise InvalidRequestError(f"{name} is a list of texts. To answer each of them, pass it to predict_batch.")
    turns = _read(name, messages)
    if not turns or turns[-1]["role"] not in ("user", "tool"):
        raise InvalidRequestError(f'{name} should end with a message from "user".')
    if turns[0]["role"] == "system":
        opening = [turns.pop(0), *(turn for turn in opening if turn["role"] != "system")]
    return Chat(name, [*opening, *turns], getattr(prompt, "tools", None))


def chat_prompts(chat_format: "ChatFormat", chats: Sequence[Chat]) -> list[Prompt]:
    end_tokens, prompts = frozenset(chat_format.stop_token_ids), []
    for name, turns, tools in chats:
        # The model's own earlier replies may hold its control tokens.
        _refuse_control_tokens(chat_format, name, (turn["content"] for turn in turns if turn["role"] != "assistant"))
        try:
            ids = chat_format.prompt_ids(turns, tools=tools)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{name}: {error}" if len(chats) > 1 else str(error)) from None
        prompts.append(Prompt(name, ids, turns[-1]["content"], end_tokens, chat_format.decode))
    return prompts


def middle_prompt(chat_format: "ChatFormat", prefix: str, suffix: str) -> Prompt:
    """Ask for the code between `prefix` and `suffix`, in the layout that the model was pretrained on."""
    tokenizer, code = chat_format.tokenizer, (checked_text("prefix", prefix), checked_text("suffix", suffix))
    for layout in _MIDDLE_LAYOUTS:
        markers = [part for part in layout if isinstance(part, str)]
        if all(tokenizer.token_to_id(marker) is not None for marker in markers):
            break
    else:
        raise InvalidRequestError(
            "This model's tokenizer has no fill-in-the-middle tokens, so it can't use a suffix. "
            "Leave the suffix out, or use a code model such as Qwen/Qwen2.5-Coder-1.5B."
        )
    _refuse_control_tokens(chat_format, "The code", code)
    ends = [token_id for token in (*markers, *_MIDDLE_ENDS) if (token_id := tokenizer.token_to_id(token)) is not None]

    def decode(ids: Sequence[int]) -> str:
        # After a marker, since a decoder may strip a text's first space, and here that is indentation.
        return tokenizer.decode([ends[0], *ids], skip_special_tokens=False).removeprefix(markers[0])

    ids = tokenizer.encode("".join(part if isinstance(part, str) else code[part] for part in layout)).ids
    return Prompt("The code", ids, prefix, frozenset({*ends, *chat_format.stop_token_ids}), decode)


def _refuse_control_tokens(chat_format: "ChatFormat", name: str, texts: Iterable[str]) -> None:
    if marker := chat_format.renderer.control_tokens.search("\n".join(texts)):
        raise InvalidRequestError(
            f"{name} has {marker[0]}, which this model would obey as a control token. Remove or respell it; "
            "the model's markers are added for you."
        )


def _read(name: str, messages: Iterable[Any]) -> list[Turn]:
    try:
        return read_messages(messages)
    except RowError as error:
        raise InvalidRequestError(f"{name} can't be used: {error}.") from None


def _field(item: object, field: str, name: str) -> str:
    value = item.get(field) if isinstance(item, Mapping) else getattr(item, field, None)
    return checked_text(f"{name}.{field}", value)
