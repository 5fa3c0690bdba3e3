import re

import numpy as np
import pytest

from tuning_sdk.errors import InvalidRequestError
from tuning_sdk.language_models import TuningOptions
from tuning_sdk.sweeps.grid import SweepRequest, expand

VARIANTS = {"lora": {}, "4-bit": {"method": "qlora"}}
GRID = {"accelerator_type": ["GPU", "TPU"], "lora_rank": [8, 80]}


def trials(**arguments):
    return {trial.name: trial.settings for trial in expand(SweepRequest(**arguments))}


def test_each_variant_meets_each_point_of_the_grid_under_a_name_that_says_so():
    named = trials(base={"seed": 1, "method": "lora"}, variants=VARIANTS, grid=GRID, prefix="ann")
    assert len(named) == 8
    assert named["ann-4-bit,accelerator_type=TPU,lora_rank=80"] == {
        "seed": 1,
        "method": "qlora",
        "accelerator_type": "TPU",
        "lora_rank": 80,
    }
    assert list(trials()) == ["base"]


def test_a_field_of_an_object_can_be_varied_without_losing_the_others():
    base = {"options": TuningOptions(weight_decay=0.1), "pipeline_parameters": {"dtype": "float32"}}
    grid = {"options": [{"lora_alpha": 8}], "warmup_steps": [3], "pipeline_parameters.sharding": ["shard"]}
    assert trials(base=base, grid=grid) == {
        "lora_alpha=8,warmup_steps=3,sharding=shard": {
            "weight_decay": 0.1,
            "lora_alpha": 8,
            "warmup_steps": 3,
            "pipeline_parameters.dtype": "float32",
            "pipeline_parameters.sharding": "shard",
        }
    }


def test_a_later_length_replaces_an_earlier_one_and_none_restores_a_default():
    named = trials(base={"epochs": 2, "seed": 5}, grid={"train_steps": [7], "seed": [None]})
    assert named == {"train_steps=7,seed=default": {"train_steps": 7}}


@pytest.mark.parametrize("values", [(4, 8), range(4, 9, 4), np.array([4, 8]), {8, 4}, ["4", 8.0, 4]])
def test_values_come_in_any_collection_and_none_is_paid_for_twice(values):
    assert trials(grid={"lora_rank": values}) == {"lora_rank=4": {"lora_rank": 4}, "lora_rank=8": {"lora_rank": 8}}


def test_names_stay_unique_and_harmless_whatever_the_text():
    texts = ["../../x", "a b", "a/b", "$(rm)", "=1+1", "", "長" * 500, "長" * 501]
    names = list(trials(variants={"../..": {}, "<b>": {}}, grid={"default_context": texts}, prefix="/p q"))
    assert len(names) == 16
    assert all(re.fullmatch(r"p_q-[\w.+=,~-]{1,60}", name) and ".." not in name for name in names)


@pytest.mark.parametrize(
    ("lists", "count"),
    [
        ({"run": "lora"}, 4),
        ({"run": ["lora_rank=8"]}, 4),
        ({"run": ["*TPU*", "p-lora,accelerator_type=GPU,lora_rank=8"]}, 5),
        ({"skip": [{"method": "qlora", "accelerator_type": "TPU"}]}, 6),
        ({"run": ["4-bit"], "skip": {"lora_rank": "80"}}, 2),
    ],
)
def test_run_and_skip_take_names_variants_patterns_and_settings(lists, count):
    assert len(trials(variants=VARIANTS, grid=GRID, prefix="p", **lists)) == count


def test_each_kind_of_machine_gets_its_own_settings_and_the_narrowest_wins():
    machines = {
        "v6e": {"tuning_job_location": "us-east5"},
        "TPU": {"tuning_job_location": "us-west4", "network": "tpus"},
    }
    named = trials(grid={"accelerator": ["TPU v6e", "v5e", "L4"]}, machines=machines)
    assert [(s.get("tuning_job_location"), s.get("network")) for s in named.values()] == [
        ("us-east5", "tpus"),
        ("us-west4", "tpus"),
        (None, None),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"lora_rnk": [1]}}, 'grid: Unknown name "lora_rnk". Did you mean "lora_rank"'),
        ({"grid": {"dtype": ["float32"]}}, '"pipeline_parameters.dtype"'),
        ({"grid": {"tensor_parallel": [2]}}, 'kind="inference"'),
        ({"grid": {"lora_rank": [8, 0]}}, "lora_rank should be greater than 0"),
        ({"grid": {"lora_rank": []}}, "lora_rank has no values"),
        ({"grid": {"accelerator_type": ["GPU", "CPU"]}}, "Unsupported accelerator type: CPU"),
        ({"grid": {"seed": range(10**12)}}, "at most 10,000 trials"),
        ({"variants": {"a": {"max_cost_usd": 1}}}, "covers the whole sweep"),
        ({"base": {"pipeline_parameters": {"max_cost_usd": 1}}}, "covers the whole sweep"),
        ({"variants": VARIANTS, "skip": ["4bit"]}, "skip: '4bit' matches no trial. Did you mean \"4-bit\""),
        ({"variants": VARIANTS, "run": []}, "leave no trial"),
        ({"machines": {"TPU": {"network": "n"}}}, 'no trial asks for "TPU"'),
        ({"machines": {"H1000": {}}}, 'machines: Unknown accelerator "H1000"'),
        ({"shards": 0}, "shards should be greater than 0"),
    ],
)
def test_a_mistake_is_named_with_what_would_work(arguments, message):
    with pytest.raises(InvalidRequestError, match=re.escape(message)):
        trials(**arguments)
