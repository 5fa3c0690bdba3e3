"""Messages in the forms of OpenAI, ShareGPT, Vertex and Gemini, turned into the one form that templates take."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tuning_sdk.datasets.faults import MAX_MESSAGES, RowError
from tuning_sdk.datasets.values import is_list, is_missing, parse_json, to_json_value, to_list, to_text

# Always "role" and "content" (text). Where they apply: "weight" (0), "reasoning_content", "tool_calls" (whose
# arguments are objects), "tool_call_id" and "name".
Turn = dict[str, Any]
Tool = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_CHAT_ROLES = ("user", "assistant", "system")
_TEXT_PARTS = (None, "text", "input_text", "output_text")


def field_key(name: object) -> str:
    """Return what identifies a field however it was typed: "Input Text", "input_text" and "inputText" are one."""
    return "".join(filter(str.isalnum, str(name))).casefold()


def read_messages(items: Iterable[Any]) -> list[Turn]:
    """Return the messages in the standard form, less any empty system message."""
    turns: list[Turn] = []
    uses_tools = False
    for number, item in enumerate(items, 1):
        if number > MAX_MESSAGES:
            raise RowError(f"the row is over the limit of {MAX_MESSAGES:,} messages. Split the conversation")
        try:
            if type(item) is dict and len(item) == 2 and item.get("role") in _CHAT_ROLES and "content" in item:
                turns.append({"role": item["role"], "content": flatten(item["content"], "content")})
            else:
                turns += _read_message(item)
                uses_tools |= "tool_calls" in turns[-1]
        except RowError as error:
            raise RowError(f"in message {number}, {error}") from None
    if uses_tools:
        _pair_calls_with_results(turns)
    return [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]


def trained_indices(turns: list[Turn]) -> Iterator[int]:
    """A greeting that comes before any question answers no prompt, and is left as context."""
    asked = False
    for index, turn in enumerate(turns):
        asked = asked or turn["role"] == "user"
        if asked and turn["role"] == "assistant" and "weight" not in turn:
            yield index


def flatten(content: Any, field: str) -> str:
    """Return the text of a string or of content parts."""
    if isinstance(content, Mapping) and ("parts" in content or "text" in content):
        content = content.get("parts", [content])
    if not is_list(content):
        return to_text(content, field)
    pieces: list[str] = []
    for part in content:
        if text := _part_text(part, field):
            if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
                pieces.append("\n")
            pieces.append(text)
    return "".join(pieces)


def read_tools(value: Any) -> list[Tool] | None:
    """Return function definitions as OpenAI writes them."""
    tools = []
    for tool in to_json_value(to_list(value, "tools"), "tools"):
        fields = _fields(tool, "a tool")
        for function in to_list(fields.get("functiondeclarations"), "tools") or [fields.get("function", tool)]:
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise RowError('each of "tools" should be a function with a "name"')
            tools.append({"type": "function", "function": function})
    return tools or None


def _fields(value: Any, what: str) -> dict[str, Any]:
    """Return the fields that are set. Arrow gives each object the fields of all the others, as nulls."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise RowError(f"{what} should be an object, not {type(value).__name__}")
    return {field_key(name): item for name, item in value.items() if item is not None}


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _part_text(part: Any, field: str) -> str:
    if isinstance(part, str):
        return to_text(part, field)
    fields = _fields(part, f'a part of "{field}"')
    if "text" not in fields or fields.get("type") not in _TEXT_PARTS:
        kind = fields.get("type") or next((name for name in part if part[name] is not None), "empty")
        raise RowError(f'"{field}" has a part that is not text ({kind!s:.40}). Only text can be trained on')
    return to_text(fields["text"], field)


def _read_message(item: Any) -> list[Turn]:
    fields = _fields(item, "the message")
    speaker = to_text(_first(fields, "role", "from", "author"), "role").strip().lower()
    content = _first(fields, "content", "value", "text")
    calls = list(to_list(fields.get("toolcalls"), "tool_calls"))
    if not is_missing(fields.get("functioncall")):
        calls.append(fields["functioncall"])
    reasoning = flatten(_first(fields, "reasoningcontent", "reasoning", "thinking"), "reasoning_content")
    results: list[Turn] = []
    if "parts" in fields:
        speaker = speaker or "user"
        content, thoughts, part_calls, results = _sort_gemini_parts(fields["parts"])
        reasoning += thoughts
        calls += part_calls
    if speaker not in _ROLES:
        found = f'the role is "{speaker:.40}"' if speaker else 'there is no "role"'
        raise RowError(f"{found}. Use system, user, assistant or tool")
    if speaker == "function_call":
        content = parse_json(content, "value") if isinstance(content, str) else content
        content, calls = "", content if isinstance(content, list) else [content]
    role = _ROLES[speaker]
    if role == "system" and content is None and fields.keys() - {"role", "from", "author", "name", "weight"}:
        raise RowError('the system text is not in a field named "content"')
    turn: Turn = {"role": role, "content": _result_text(content) if role == "tool" else flatten(content, "content")}
    if role == "assistant":
        if reasoning.strip():
            turn["reasoning_content"] = reasoning
        if calls:
            turn["tool_calls"] = [_read_call(call) for call in calls]
        if not _is_trained(fields.get("weight")):
            turn["weight"] = 0
    elif calls:
        raise RowError(f"a {role} message has tool calls. Only the assistant can call tools")
    for name in ("name", "tool_call_id"):
        if text := to_text(fields.get(field_key(name)), name):
            turn[name] = text
    return results if results and not turn["content"] else [*results, turn]


def _sort_gemini_parts(parts: Any) -> tuple[list[Any], str, list[Any], list[Turn]]:
    texts, thoughts, calls, results = [], [], [], []
    for part in [parts] if isinstance(parts, str | Mapping) else to_list(parts, "parts"):
        fields = {} if isinstance(part, str) else _fields(part, "a part")
        if "functioncall" in fields:
            calls.append(fields["functioncall"])
        elif "functionresponse" in fields:
            result = _fields(fields["functionresponse"], "functionResponse")
            name = to_text(result.get("name"), "name")
            results.append({"role": "tool", "content": _result_text(result.get("response")), "name": name})
        elif fields.get("thought") is True:
            thoughts.append(part)
        else:
            texts.append(part)
    return texts, flatten(thoughts, "parts"), calls, results


def _result_text(content: Any) -> str:
    """A tool's result is text, text parts, or any JSON value."""
    content = to_json_value(content, "content")
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if isinstance(content, dict | list) and not (content and is_parts):
        return json.dumps(content, ensure_ascii=False)
    return flatten(content, "content")


def _is_trained(weight: Any) -> bool:
    if is_missing(weight):
        return True
    if (text := to_text(weight, "weight")) not in ("0", "1", "false", "true"):
        raise RowError(f'"weight" is {text:.20}. Use 1 to train on the message or 0 to leave it as context')
    return text in ("1", "true")


def _read_call(call: Any) -> dict[str, Any]:
    outer = _fields(call, "a tool call")
    function = _fields(outer["function"], '"function"') if "function" in outer else outer
    if not (name := to_text(function.get("name"), "name")):
        raise RowError('a tool call has no "name"')
    arguments = _first(function, "arguments", "args", "parameters")
    if is_missing(arguments):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parse_json(arguments, "arguments")
    if not isinstance(arguments, Mapping):
        raise RowError(f'the "arguments" of {name} should be a JSON object')
    function = {"name": name, "arguments": to_json_value(arguments, "arguments")}
    return {"id": to_text(outer.get("id"), "id"), "type": "function", "function": function}


def _pair_calls_with_results(turns: list[Turn]) -> None:
    """Give ids to calls that have none, and to their results in the same order."""
    waiting: list[str] = []
    for index, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            for number, call in enumerate(calls):
                call["id"] = call["id"] or f"call{index:03}{number:02}"
            waiting = [call["id"] for call in calls]
        elif turn["role"] == "tool" and waiting:
            answered = turn.setdefault("tool_call_id", waiting[0])
            waiting = [call_id for call_id in waiting if call_id != answered]
