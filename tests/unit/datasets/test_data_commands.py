import json

import pytest
from click.testing import CliRunner

from tests.unit.datasets.rows import TOOLS, chat, jsonl, pair, read, saved, tool_chat
from tuning_sdk.cli import main

ROWS = [pair("Sky?", "blue") | {"id": 1}, pair("Sea?", "green"), pair("Sky? ", "blue"), pair("Sky?", "grey")]


def run(*arguments):
    return CliRunner().invoke(main, ["data", *map(str, arguments)])


@pytest.fixture
def data(tmp_path):
    return saved(tmp_path, "train.jsonl", jsonl(*ROWS))


def test_check_without_a_model_finds_duplicates_conflicts_and_overlap(data, tmp_path):
    held_out = saved(tmp_path, "test.csv", "question,answer\nCoal?,black\nSea?,blue\n")
    report = json.loads(run("check", data, "--evaluation-data", held_out, "--json").stdout)
    assert (report["rows"], report["layout"], report["ignored_columns"]) == (4, "input_text/output_text", ["id"])
    assert [report[name]["lines"] for name in ("duplicates", "conflicts", "overlap")] == [[3], [4], [3]]
    assert (report["lengths"]["unit"], report["answer_share"]) == ("characters", 0.5)
    assert [bin_["rows"] for bin_ in report["lengths"]["histogram"]] == [2, 2]


def test_check_with_a_model_counts_tokens_and_marks_the_trained_ones(data, model_folder):
    output = run("check", data, "--model", model_folder(), "--default-context", "Be brief.").stdout
    assert "Be brief.<|im_end|>\n<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n[[blue<|im_end|>]]" in output
    assert all(word in output for word in ("Tokens", "Answer share", "Duplicates", "####"))


def test_check_refuses_what_tuning_would(data, model_folder):
    result = run("check", data, "--model", model_folder(), "--max-context-length", 5)
    assert result.exit_code != 0
    assert "lines 1, 2, 3, 4: longer than" in result.stderr


def test_check_prints_terminal_codes_as_text(tmp_path):
    output = run("check", saved(tmp_path, "a.jsonl", jsonl(pair("[bold]Q", "\x1b[2JA")))).stdout
    assert "[bold]Q\nassistant: [[\\x1b[2JA]]" in output


def test_convert_writes_jsonl_that_reads_the_same(tmp_path):
    rows = [{"q": "Été\u2028?", "a": "007"}, {"messages": tool_chat("Wait."), "tools": TOOLS}]
    source = saved(tmp_path, "a.jsonl", jsonl(*rows))
    output = run("convert", source, "--columns", "prompt=q", "--columns", "completion=a").stdout
    assert list(map(json.loads, output.splitlines())) == [{"messages": chat("Été\u2028?", "007")}, rows[1]]
    assert read(saved(tmp_path, "b.jsonl", output)) == read(source, columns={"prompt": "q", "completion": "a"})


def test_convert_writes_nothing_for_faulty_data(tmp_path):
    result = run("convert", saved(tmp_path, "a.jsonl", jsonl(*ROWS, pair("Q", ""))))
    assert (result.exit_code != 0, result.stdout) == (True, "")
    assert "line 5" in result.stderr
