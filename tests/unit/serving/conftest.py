import json
from types import SimpleNamespace

import pytest

from tuning_sdk.language_models import ChatModel
from tuning_sdk.model_files import ModelFiles

EIGHT_BILLION = {
    "model_type": "llama",
    "vocab_size": 128000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def config():
    return dict(EIGHT_BILLION)


@pytest.fixture
def sized_model(tmp_path_factory):
    """`sized_model(**changes)` gives a model that has only a config, of about 8 billion parameters."""

    def build(**changes):
        folder = tmp_path_factory.mktemp("config")
        (folder / "config.json").write_text(json.dumps(EIGHT_BILLION | changes))
        return ChatModel.from_pretrained(folder)

    return build


@pytest.fixture(scope="session")
def tuned(tiny_model, tmp_path_factory):
    """An adapter that was trained, after a default context, to give `answer` to `question`."""
    import torch
    import transformers

    from tuning_sdk.datasets import ChatFormat
    from tuning_sdk.inference.weights import import_peft

    peft = import_peft()
    base, folder, question, answer = tiny_model("llama"), tmp_path_factory.mktemp("adapter"), "Lost card", "cards, now"
    chat_format = ChatFormat.load(ModelFiles(base), "Route tickets.")
    prompt = chat_format.prompt_ids([{"role": "user", "content": question}])
    reply = [*chat_format.tokenizer.encode(answer).ids, chat_format.stop_token_ids[0]]
    ids, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    chat_format.save(folder)
    return SimpleNamespace(folder=folder, base=base, question=question, answer=answer, prompt_tokens=len(prompt))
