import json
import re
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

from tuning_sdk.datasets import ChatFormat
from tuning_sdk.errors import InvalidRequestError, ModelError, StorageError
from tuning_sdk.inference import export
from tuning_sdk.inference.export_check import ExportMismatchError
from tuning_sdk.inference.new_files import new_folder
from tuning_sdk.language_models import TextGenerationModel
from tuning_sdk.storage import CloudLocation


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def on_bfloat16(tiny_model, tuned_folder, tmp_path_factory):
    """`on_bfloat16(scale)` gives the tuned adapter, scaled, over a copy of its base in bfloat16."""

    def build(scale):
        root = tmp_path_factory.mktemp("bfloat16")
        base, adapter = shutil.copytree(tiny_model(), root / "base"), shutil.copytree(tuned_folder(), root / "adapter")
        transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.bfloat16).save_pretrained(base)
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base), lora_alpha=16 * scale)
        return TextGenerationModel.from_pretrained(adapter)

    return build


@pytest.mark.parametrize(
    ("method", "merged"), [("lora", False), ("lora", True), ("qlora", False), ("qlora", True), ("full", False)]
)
def test_the_code_in_the_model_card_gets_the_tuned_answer(tuned_folder, tmp_path, capsys, monkeypatch, method, merged):
    model = TextGenerationModel.from_pretrained(tuned_folder(method))

    result = model.export(tmp_path / "new" / "model", merged=merged, check=["sky?", "drink?"])

    monkeypatch.chdir(result)
    card = ModelCard.load("README.md")
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1].replace("Hello", "drink?"), {})
    assert capsys.readouterr().out == "café, 日本茶\n"
    assert card.data.library_name == ("transformers" if result.merged else "peft")
    assert str(tmp_path.parent) not in card.content
    assert result.merged == (merged or method == "full") == (tmp_path / "new/model/model.safetensors").exists()
    assert (result.check.same_tokens, result.check.tokens) == (21, 21)
    assert TextGenerationModel.from_pretrained(result).predict("sky?").text == model.predict("sky?").text == "blue"
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    assert len({path.stat().st_mode for path in (tmp_path / "new/model").iterdir()}) == 1


def test_a_merged_model_can_still_be_compared_with_its_base(tuned, rows, tmp_path):
    merged = TextGenerationModel.from_pretrained(tuned.export(tmp_path, merged=True))

    assert merged.evaluate(rows).metrics.loc["exact_match"].tolist() == [0, 1]


def test_the_export_decodes_greedily_whatever_its_base_did(tuned_folder, tmp_path):
    folder = shutil.copytree(tuned_folder(), tmp_path / "tuned")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7, repetition_penalty=1.1)

    TextGenerationModel.from_pretrained(folder).export(tmp_path / "out", check=False)

    settings = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert settings == {"bos_token_id": 1, "eos_token_id": [2], "pad_token_id": 0, "do_sample": False}


def test_a_merged_config_keeps_the_names_that_older_servers_read(on_bfloat16, tmp_path):
    model = on_bfloat16(1)
    edit_json(model.files.base.find("config.json"), rope_parameters=None, rope_theta=10001.0, torch_dtype="bfloat16")

    TextGenerationModel.from_pretrained(model.files.reference).export(tmp_path, merged=True, dtype="float32")

    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["rope_theta"], config["dtype"], config["torch_dtype"]) == (10001.0, "float32", "float32")


def test_merging_keeps_the_dtype_that_can_hold_the_adapter(on_bfloat16, tmp_path):
    assert on_bfloat16(1).export(tmp_path / "large", merged=True).dtype == "bfloat16"

    small = on_bfloat16(0.002)
    with pytest.raises(ExportMismatchError, match=r"bfloat16 would keep only \d+%"):
        small.export(tmp_path / "small", merged=True, dtype="bfloat16")
    assert small.export(tmp_path / "small", merged=True).dtype == "float32"

    name = "model.layers.0.mlp.up_proj"
    adapter = load_file(small.files.find("adapter_model.safetensors"))
    down, up = (adapter[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    before, after = (load_file(f / "model.safetensors") for f in (small.files.base.folder(), tmp_path / "small"))
    torch.testing.assert_close(after[f"{name}.weight"] - before[f"{name}.weight"], 0.004 * up @ down, atol=1e-7, rtol=0)


def spoil_weights(folder):
    path = folder / "adapter_model.safetensors"
    save_file({name: tensor * 0 for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_weights, "would answer differently"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"), "other tokens"),
        (lambda folder: edit_json(folder / "generation_config.json", eos_token_id=0), "would stop at"),
    ],
)
def test_an_export_that_answers_differently_leaves_nothing(tuned, tmp_path, monkeypatch, spoil, message):
    save = ChatFormat.save
    monkeypatch.setattr(ChatFormat, "save", lambda self, folder: (save(self, folder), spoil(folder)))

    with pytest.raises(ExportMismatchError, match=message):
        tuned.export(tmp_path / "deep" / "out")
    assert not list(tmp_path.iterdir())


def test_a_model_without_weights_is_refused_even_unchecked(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))

    with pytest.raises(ModelError, match="no safetensors weights"):
        TextGenerationModel.from_pretrained(folder).export(tmp_path / "out", check=False)


def test_an_interrupted_export_leaves_an_empty_folder_empty(tuned, tmp_path, mocker):
    mocker.patch.object(export, "model_card", side_effect=KeyboardInterrupt)

    with pytest.raises(KeyboardInterrupt):
        tuned.export(tmp_path, check=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        (".", {}, InvalidRequestError, "never overwritten"),
        ("notes.txt", {}, InvalidRequestError, "never overwritten"),
        ("notes.txt/model", {}, StorageError, "Can't write"),
        ("out", {"dtype": "float16"}, InvalidRequestError, "merged=True"),
        ("out", {"dtype": "int8", "merged": True}, InvalidRequestError, "bfloat16, float16, float32"),
    ],
)
def test_a_refused_export_touches_nothing(tuned, tmp_path, name, options, error, message):
    (tmp_path / "notes.txt").write_text("mine")

    with pytest.raises(error, match=message):
        tuned.export(tmp_path / name, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("existed", [False, True])
def test_files_that_appear_during_an_export_are_kept(tmp_path, existed):
    target = tmp_path if existed else tmp_path / "out"

    with pytest.raises(StorageError), new_folder(target) as staged:
        (staged / "README.md").write_text("ours")
        target.mkdir(exist_ok=True)
        (target / "README.md").write_text("mine")
    assert [path.read_text() for path in target.iterdir()] == ["mine"]


@pytest.mark.parametrize("fails", [False, True])
def test_a_bucket_gets_the_whole_export_or_none(tuned, mocker, fails):
    stored = {}

    def upload(self, source):
        if fails and len(stored) == 3:
            raise StorageError("The connection broke.")
        stored[self.name] = source.read_bytes()

    mocker.patch.multiple(
        CloudLocation,
        is_file=lambda self: False,
        children=lambda self: [self / name for name in stored],
        delete=lambda self: stored.pop(self.name, None),
        upload=upload,
    )

    if fails:
        with pytest.raises(StorageError):
            tuned.export("gs://bucket/model", check=False)
        assert not stored
    else:
        assert tuned.export("gs://bucket/model/", check=False).path == "gs://bucket/model"
        assert list(stored)[-1] == "adapter_config.json"
        assert {"adapter_model.safetensors", "tokenizer.json", "chat_template.jinja", "README.md"} < set(stored)
