"""Our ids against those of transformers."""

import random
import subprocess
import sys

import pytest
from tokenizers import normalizers, pre_tokenizers, processors

from tests.unit.datasets.conftest import CORPUS
from tests.unit.datasets.rows import chat, jsonl, pair, saved
from tuning_sdk.datasets import ChatFormat, prepare_examples, word_cache
from tuning_sdk.errors import ModelError
from tuning_sdk.model_files import ModelFiles

FRAGMENTS = [*" ".join(CORPUS).split(), *"   \n\n\t\r\xa0,.'>1²٣", "e\u0301", "日本", "😀", "'s", "'LL", "<|im_end|>"]
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)])
OLD_SENTENCE_PIECE = {
    "normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    "pre_tokenizer": None,
}
STRIPPING = {"4": {"content": "<|im_end|>", "rstrip": True, "special": True, "normalized": False}}
TOKENIZERS = [
    ("llama", "PreTrainedTokenizerFast", {"pipeline": {"pre_tokenizer": DIGITS}}),
    ("llama", "GPT2Tokenizer", {"pipeline": {"pre_tokenizer": DIGITS}}),  # SmolLM2
    ("granite", "GPT2Tokenizer", {"pipeline": {"pre_tokenizer": DIGITS}}),
    ("olmo", "GPTNeoXTokenizerFast", {}),
    ("qwen2", "LlamaTokenizerFast", {}),  # DeepSeek-R1-Distill-Qwen
    ("qwen3", "Qwen2Tokenizer", {}),
    ("qwen3", "PreTrainedTokenizerFast", {}),
    ("qwen3_5", "Qwen2Tokenizer", {}),
    ("deepseek_v3", "LlamaTokenizerFast", {}),
    ("llama", "LlamaTokenizer", {"kind": "sentencepiece", "pipeline": OLD_SENTENCE_PIECE, "legacy": False}),
    ("llama", "LlamaTokenizer", {"kind": "sentencepiece", "pipeline": OLD_SENTENCE_PIECE, "legacy": True}),
    ("llama", "LlamaTokenizer", {"kind": "sentencepiece", "add_prefix_space": False}),
    ("mistral", "LlamaTokenizer", {"kind": "sentencepiece", "legacy": True}),
    ("phi3", "LlamaTokenizer", {"kind": "sentencepiece", "pipeline": OLD_SENTENCE_PIECE}),
    ("gemma2", "GemmaTokenizer", {"kind": "sentencepiece"}),
    ("llama", "PreTrainedTokenizerFast", {"added_tokens_decoder": STRIPPING}),
]


def random_texts(count, fragments=FRAGMENTS):
    generator = random.Random(0)
    choices = [*fragments, *" " * (len(fragments) // 2)]
    return ["".join(generator.choices(choices, k=generator.randrange(1, 30))) for _ in range(count)]


def assert_same_ids_as_transformers(reference, saved_to, monkeypatch):
    from transformers import AutoTokenizer

    ours = ChatFormat.load(ModelFiles(reference))
    ours.save(saved_to)
    stock, reloaded = AutoTokenizer.from_pretrained(reference), AutoTokenizer.from_pretrained(saved_to)
    texts = random_texts(200)
    expected = stock(texts, add_special_tokens=False).input_ids
    assert reloaded(texts, add_special_tokens=False).input_ids == expected
    prose = [f"A{text}." for text in random_texts(120, FRAGMENTS[:-1])]
    chats = [chat(*prose[start : start + 4]) for start in range(0, 120, 4)]
    for threshold in (10**9, 0):  # whole texts, then a word at a time
        monkeypatch.setattr(word_cache, "MIN_CHARACTERS", threshold)
        encoded = word_cache.WordCache(ours.tokenizer).encode(set(texts))
        assert [encoded[text].tolist() for text in texts] == expected
        examples = prepare_examples([{"messages": messages, "pass": threshold} for messages in chats], ours)
        for messages, [(ids, _)] in zip(chats, examples, strict=True):
            whole = stock.apply_chat_template(messages, tokenize=False).removesuffix("\n")
            assert ids.tolist() == stock(whole, add_special_tokens=False).input_ids


@pytest.mark.parametrize(("model_type", "name", "settings"), TOKENIZERS)
def test_ids_equal_those_of_auto_tokenizer(model_folder, tmp_path, monkeypatch, model_type, name, settings):
    folder = model_folder(tokenizer_class=name, config={"model_type": model_type}, **settings)
    assert_same_ids_as_transformers(folder, tmp_path, monkeypatch)


@pytest.mark.hub
def test_ids_equal_those_of_a_real_tokenizer(tmp_path, monkeypatch):
    assert_same_ids_as_transformers("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, monkeypatch)


@pytest.mark.parametrize("template", [None, "gemma"])
def test_text_starts_with_one_bos_where_the_tokenizer_adds_one(load_format, trl_template, template):
    adds_bos = {"post_processor": processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])}
    [(ids, _)] = prepare_examples(
        [pair("Q", "A")], load_format(template and trl_template(template), pipeline=adds_bos)
    )[0]
    assert (ids[0], ids.tolist().count(1)) == (1, 1)


def test_a_missing_or_foreign_tokenizer_is_refused_before_training(model_folder, load_format):
    folder = model_folder()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        ChatFormat.load(ModelFiles(folder))
    with pytest.raises(ModelError, match="only 100 embeddings"):
        prepare_examples([pair("My tyre", "is soft")], load_format(config={"vocab_size": 100}))


def test_preparing_a_file_imports_nothing_heavy(model_folder, tmp_path):
    script = (
        "import sys; from tuning_sdk.datasets import *; from tuning_sdk.model_files import ModelFiles;"
        "prepare_examples(sys.argv[1], ChatFormat.load(ModelFiles(sys.argv[2])));"
        "print(sys.modules.keys() & {'torch', 'transformers', 'pandas', 'pyarrow', 'openpyxl', 'google.cloud.storage'})"
    )
    arguments = [saved(tmp_path, "a.jsonl", jsonl(pair("Q", "A"))), model_folder()]
    assert subprocess.check_output([sys.executable, "-c", script, *arguments], text=True) == "set()\n"
