import json

import pytest
from datasets import Dataset
from helpers import load_rows

from grpo_cli.inputs.columns import match_reward_columns

CLEAN = 'prompt,answer\n"Bond, James?",007\n"Half;\nof ""one""?",1/2\n'
ROWS = [{"prompt": "Bond, James?", "answer": "007"}, {"prompt": 'Half;\nof "one"?', "answer": "1/2"}]


def load(folder, text, name="a.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return load_rows(str(folder / name), "prompt", chat=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("007\n", "007\n\n,\n") + "\n",
        "My prompts, 2026\n\n" + CLEAN.replace("prompt,", "Prompt ,"),
        'sep=;\nprompt;answer\nBond, James?;007\n"Half;\nof ""one""?";1/2',
        'prompt\tanswer\t\nBond, James?\t007\t\n"Half;\nof ""one""?"\t1/2\t\n',
        'prompt, answer\n"Bond, James?", 007\nprompt, answer\n"Half;\nof ""one""?", "1/2"\n',
    ],
)
def test_a_table_is_read_as_it_was_typed(text, encoding, tmp_path):
    assert load(tmp_path, text, encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Bond, James?,007\n", "a.csv, line 5: there are 3 cells for the 2 columns"),
        (CLEAN + "Only a prompt\n", "line 5: there are 1 cells"),
        (CLEAN + '"Never closed,1\nx,2\n', "line 5: unexpected end of data"),
        (CLEAN + ",12\n", "line 5: the prompt is ''"),
        ("question,answer\na,b\n", "there is no column 'prompt' in 'question,answer'"),
        ("Prompt,PROMPT\na,b\n", "both 'Prompt' and 'PROMPT'"),
        ("prompt,a,a\n1,2,3\n", "line 1: the column 'a' is there twice"),
        ("prompt\n", "has no rows"),
        ("", "has no rows"),
        ("prompt,answer,\nWhat is 1,000+1?,1001\n", "line 2: there are 3 cells for the 2 columns"),
        ("Prompt,Notes\nprompt,answer\n", "both line 1 and line 2 could be the header"),
        ("prompt\n[{'role': 'user'\n", "line 2: the prompt begins as a list of messages"),
        pytest.param("prompt\n" + "x" * 1_000_001, "line 2: field larger than field limit", id="long"),
    ],
)
def test_what_is_broken_is_named_with_its_line(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text)


def test_a_cell_may_hold_a_chat_and_a_row_of_json_has_a_limit(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    assert load(tmp_path, f"prompt\n{json.dumps(chat)}\n[1]\n", "a.tsv") == [{"prompt": chat}, {"prompt": "[1]"}]
    assert load(tmp_path, f"prompt\n{chat}\n", "a.tsv") == [{"prompt": chat}]
    with pytest.raises(ValueError, match="line 1: the row has 1,000,002 characters"):
        load(tmp_path, json.dumps({"prompt": "x", "notes": "y" * 1_000_001}), "a.jsonl")


def test_a_reward_finds_its_column_however_it_is_spelt(tmp_path):
    rows = dict(zip(("line 2", "line 3"), load(tmp_path, "Prompt,Right Answer\na,1\nb,\n"), strict=True))
    with pytest.warns(UserWarning, match=r"line 3: there is no 'right_answer'.* 1 of 2 rows"):
        match_reward_columns(rows, [lambda completions, right_answer, scale=1, **_: 0], "a.csv")
    assert rows["line 2"]["right_answer"] == "1"
    for reward, message in {(lambda solution, **_: 0): "has no such column", (lambda completions: 0): "kwargs"}.items():
        with pytest.raises(ValueError, match=message):
            match_reward_columns(rows, [reward], "a.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_data_keeps_its_text(encoding, tmp_path):
    row = {"prompt": "é\u2028ü", "answer": "2024-01-01"}
    (tmp_path / "a.jsonl").write_bytes(f"\r\n{json.dumps(row, ensure_ascii=False)}\r\n\r\n".encode(encoding))
    assert load_rows(str(tmp_path / "a.jsonl"), "prompt", chat=False) == [row]


def test_json_lists_parquet_and_dataset_folders_are_read(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1))
    Dataset.from_list(ROWS).to_parquet(tmp_path / "set/train.parquet")
    for source in ("a.json", "set/train.parquet", "set"):
        assert load_rows(str(tmp_path / source), "prompt", chat=False) == ROWS


def test_a_broken_line_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "a"}\n' * 6 + '{"question": ')
    with pytest.raises(ValueError, match="line 7"):
        load_rows(str(tmp_path / "a.jsonl"), "question", chat=False)
