"""Short ways to write rows, and to look at what became of them."""

import itertools
import json

import pytest

from tuning_sdk.datasets import DatasetError, read_conversations


def chat(*texts, system=None):
    turns = zip(itertools.cycle(["user", "assistant"]), texts)
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": text} for role, text in turns]


def pair(prompt, answer):
    return {"input_text": prompt, "output_text": answer}


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(source, **options):
    return [conversation.model_dump()["messages"] for conversation in read_conversations(source, **options)]


def refusal(source, **options):
    with pytest.raises(DatasetError) as caught:
        read_conversations(source, **options)
    return caught.value


def text_of(ids, chat_format):
    return chat_format.tokenizer.decode(list(map(int, ids)), skip_special_tokens=False)


def answers(example):
    """Return the ids before each run of labels, and those labels."""
    found = []
    for ids, trained in example:
        start = 0
        for is_label, run in itertools.groupby(trained):
            end = start + len(list(run))
            if is_label:
                found.append((ids[:start].tolist(), ids[start:end].tolist()))
            start = end
    return found


def labels(example, chat_format):
    return [text_of(ids, chat_format) for _, ids in answers(example)]


def tool_chat(text=None):
    call = {"id": "call_1", "type": "function", "function": {"name": "count_stock", "arguments": '{"item": "hinge"}'}}
    return [
        {"role": "user", "content": "How many?"},
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "14"},
        {"role": "assistant", "content": "Fourteen."},
    ]


PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "count_stock", "description": "Counts.", "parameters": PARAMETERS}}]
