import importlib.metadata
import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests import tiny_models
from tuning_sdk.datasets import ChatFormat
from tuning_sdk.model_files import ModelFiles

# Enough text for merges across the seams that matter: blank lines, runs of spaces, a space before a word.
CORPUS = [
    "You help with bicycles. My tyre is soft.\n\n",
    "Pump it up, then look for a puncture.\n  ",
    "user\n\nassistant\n\nsystem\n\n   the answer is 12345 or 67; it's café time\n\n",
]
MARKERS = r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>"


@pytest.fixture(scope="session")
def trl_template():
    folder = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
    return lambda name: (folder / f"{name}.jinja").read_text("utf-8")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Writes the tokenizer files and config of a model. Its markers are special tokens, and it has no weights."""

    def write(template=tiny_models.CHAT_TEMPLATE, *, eos="<eos>", kind="bytes", config=None, pipeline=None, **settings):
        special = list(dict.fromkeys(["<unk>", "<bos>", eos, *re.findall(MARKERS, template or "")]))
        if kind == "bytes":
            tokenizer = Tokenizer(models.BPE())
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
            trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
            tokenizer.train_from_iterator(CORPUS, trainer)
        else:
            tokenizer = _sentence_piece(special)
        for part, value in (pipeline or {}).items():
            setattr(tokenizer, part, value)
        folder = tmp_path_factory.mktemp("model")
        tokenizer.save(str(folder / "tokenizer.json"))
        named = {"bos_token": "<bos>", "eos_token": eos, "unk_token": "<unk>", "pad_token": eos}
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template} | named | settings
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        config = tiny_models.DIMENSIONS | {"model_type": "llama", "vocab_size": 1000} | (config or {})
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


@pytest.fixture(scope="session")
def load_format(model_folder):
    def load(*arguments, default_context=None, **settings):
        return ChatFormat.load(ModelFiles(model_folder(*arguments, **settings)), default_context)

    return load


@pytest.fixture(scope="session")
def chatml(load_format):
    return load_format(eos="<|im_end|>")


def _sentence_piece(special):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(" ".join(CORPUS).split("\n"), trainers.BpeTrainer(special_tokens=special))
    model = json.loads(trained.to_str())["model"]
    vocab = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, list(map(tuple, model["merges"])), byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
