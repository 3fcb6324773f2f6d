import csv
import json
import warnings
from functools import partial, wraps

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from helpers import load_rows

from grpo_cli.inputs.columns import match_reward_columns
from grpo_runtime.rewards.builtin import exact_match

CLEAN = 'prompt,answer\n"Bond, James?",007\n"Half;\nof ""one""?",1/2\n'
ROWS = [{"prompt": "Bond, James?", "answer": "007"}, {"prompt": 'Half;\nof "one"?', "answer": "1/2"}]


def load(folder, text, name="a.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return load_rows(str(folder / name), "prompt", chat=False)


@pytest.mark.filterwarnings("ignore:.*is read as the header")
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
        ("prompt\n[{'role': user}] Hi\n", "line 2: the prompt begins as a list of messages"),
        ("prompt\n[{'role': 'user'}]\n", "line 2: the prompt begins as a list of messages"),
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


def saved_in_every_format(rows, folder):
    """As the usual libraries write them."""
    dataset = Dataset(pa.Table.from_pylist(rows))
    dataset.to_parquet(folder / "a.parquet")
    dataset.to_csv(folder / "datasets.csv")
    (folder / "a.json").write_text(json.dumps(rows, indent=1))
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, dialect in (("a.csv", "excel"), ("a.tsv", "excel-tab")):
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), dialect=dialect)
            writer.writeheader()
            writer.writerows(rows)
    return sorted(map(str, folder.iterdir()))


TEXTS = ["a\r\nb", "a\nb\n", "  indented", '"Hi", he said', "007", "NA", "\u2028😀\t", '[{"role": "user"}] Valid?']
TEXTS += ["[{'name': 'Ann]', 'role': 'admin'}] Who is the admin? [1]"]
CHAT = [{"role": "system", "content": "} {"}, {"role": "user", "content": 'It\'s\n"{a} {b}" \\'}]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("prompts", [TEXTS, [CHAT, CHAT[:1] * 2]], ids=["text", "chat"])
def test_the_same_rows_give_the_same_prompts_from_every_format(prompts, tmp_path):
    rows = [{"prompt": prompt, "kind, or type": "prompt"} for prompt in prompts]
    for source in saved_in_every_format(rows, tmp_path):
        assert load_rows(source, "prompt", chat=False) == rows, source


def test_a_chat_that_is_stored_as_text_is_a_chat_in_every_format(tmp_path):
    with pytest.warns(UserWarning, match="spells out a list of messages") as said:
        for source in saved_in_every_format([{"prompt": json.dumps(CHAT)}], tmp_path):
            assert load_rows(source, "prompt", chat=True) == [{"prompt": CHAT}]
    assert sum("spells out" in str(each.message) for each in said) == 3  # Not for a table


def test_a_message_in_parquet_has_only_its_own_keys(tmp_path):
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "search", "arguments": {"query": "b"}}]
    rows = [{"prompt": [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "1"}]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert load_rows(str(tmp_path / "a.parquet"), "prompt", chat=False) == rows


@pytest.mark.parametrize("name", ["x" * 10_000, "two\nlines"], ids=["long", "two lines"])
def test_a_header_may_be_of_any_length(name, tmp_path):
    assert load(tmp_path, f'"{name}",prompt,answer\n1,2,3\n') == [{name: "1", "prompt": "2", "answer": "3"}]


def test_no_line_of_a_table_is_left_out_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="line 3 is read as the header.*left out: 1, 5"):
        assert load(tmp_path, "Title\n\nprompt\na\nprompt\nb\n") == [{"prompt": "a"}, {"prompt": "b"}]


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{0}\n\n{1}\n"), ("a.json", "[\n{0},\n{1}\n]")])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (r'"Hi \ud83d"', r"'\\ud83d' after 'Hi '.*half of a surrogate pair"),
        (r'[{"role": "user", "content": "\ude00"}]', "half of a surrogate pair"),
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ('"a", "notes": ' + "[" * 600 + "]" * 600, "nested too deeply"),
        ('"a", "answer": ' + "1" * 5000, "digits"),
        ("'a'", "Expecting value"),
    ],
    ids=["surrogate", "surrogate in a chat", "too deep to parse", "too deep to copy", "long number", "syntax"],
)
def test_a_bad_row_of_json_is_named_with_its_line(name, form, value, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"{name}, line 3\b.*{cause}"):
        load(tmp_path, form.format(r'{"prompt": "\ud83d\ude00"}', f'{{"prompt": {value}}}'), name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_bytes_that_are_not_text_are_named_with_their_line(encoding, tmp_path):
    (tmp_path / "a.csv").write_bytes("prompt\na\n\ud83d b\n".encode(encoding, "surrogatepass"))
    with pytest.raises(ValueError, match=f"a.csv, line 3: this is not {encoding[:5].upper()}"):
        load_rows(str(tmp_path / "a.csv"), "prompt", chat=False)


def test_such_bytes_in_parquet_are_named_with_their_row(tmp_path):
    cells = pa.array([b"a", "\ud83d".encode(errors="surrogatepass")]).view(pa.string())
    pq.write_table(pa.table({"prompt": cells}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet, row 2: a cell is not UTF-8"):
        load_rows(str(tmp_path / "a.parquet"), "prompt", chat=False)


@pytest.mark.parametrize(
    "cell",
    [
        {"reward_model": {"style": "rule", "ground_truth": "007"}},
        {"reward_model.ground_truth": "007"},
        {"reward_model": {"ground_truth": {"target": ["Bond", "007"]}}},
    ],
    ids=["nested", "flat", "several"],
)
def test_verls_answer_reaches_a_built_in_reward_from_every_format(cell, tmp_path):
    for source in saved_in_every_format([{"prompt": CHAT, **cell}], tmp_path):
        (row,) = load_rows(source, "prompt", chat=False)
        match_reward_columns({"row 1": row}, [exact_match], source)
        assert exact_match(["007", "7"], **{name: [value] * 2 for name, value in row.items()}) == [1, 0]


@pytest.mark.parametrize("cell", ["skywork", "7", {"name": "skywork"}])
def test_beside_an_answer_a_column_named_reward_model_need_not_be_verls(cell):
    rows = {"line 1": {"answer": "7", "reward_model": cell}, "line 2": {"answer": None, "reward_model": cell}}
    with pytest.warns(UserWarning, match="line 2: there is no 'answer'"):
        match_reward_columns(rows, [exact_match], "a.jsonl")
    assert rows["line 2"]["reward_model"] == cell
    assert exact_match(["7"] * 2, answer=["7", None], reward_model=[cell] * 2) == [1, None]


def test_a_missing_answer_is_named_before_the_run():
    with pytest.raises(ValueError, match=r"takes 'answer', or verl's 'reward_model\.ground_truth'.*'solution'"):
        match_reward_columns({"line 1": {"solution": "1"}}, [exact_match], "a.jsonl")
    with pytest.raises(ValueError, match=r"line 1: .*no ground_truth"):
        match_reward_columns({"line 1": {"reward_model": {"style": "rule"}}}, [exact_match], "a.jsonl")
    rows = {"line 1": {"Answer": 0}, "line 2": {"reward_model": {"ground_truth": ""}}}
    with pytest.warns(UserWarning, match=r"line 2: there is no 'answer'.* 1 of 2 rows"):
        match_reward_columns(rows, [exact_match], "a.jsonl")


@pytest.mark.parametrize("column", ["answer", "reward_model.ground_truth"])
@pytest.mark.parametrize("answers", [["Paris", "7"], ["7"], [1, 7]])
def test_a_list_of_answers_is_rewarded_or_a_table_says_why_not(column, answers, tmp_path, recwarn):
    for source in saved_in_every_format([{"prompt": "a", column: answers}], tmp_path):
        (row,) = load_rows(source, "prompt", chat=False)
        recwarn.clear()
        warnings.simplefilter("always")
        match_reward_columns({"row 1": row}, [exact_match], source)
        is_said = any("text of one answer" in str(each.message) for each in recwarn)
        rewards = exact_match(["7"], **{name: [value] for name, value in row.items()})
        assert (rewards, is_said) == (([0], True) if source.endswith("sv") else ([1], False)), source


@pytest.mark.filterwarnings("error")
def test_other_answers_in_brackets_are_plain_text():
    rows = {text: {"answer": text} for text in ("[0, 1)", "[a, b]", "{1, 2}", "[" + "1" * 5000)}
    match_reward_columns(rows, [exact_match], "a.csv")


def test_an_array_that_numpy_has_shortened_is_refused(tmp_path):
    Dataset.from_list([{"prompt": "a", "reward_model": {"ground_truth": ["7"] * 2000}}]).to_csv(tmp_path / "a.csv")
    (row,) = load_rows(str(tmp_path / "a.csv"), "prompt", chat=False)
    with pytest.raises(ValueError, match="no ground_truth"):
        match_reward_columns({"line 2": row}, [exact_match], "a.csv")


def test_a_null_in_a_message_is_dropped_in_every_format_but_not_one_that_a_tool_is_given(tmp_path):
    for source in saved_in_every_format([{"prompt": [CHAT[1] | {"name": None}]}], tmp_path):
        assert load_rows(source, "prompt", chat=False) == [{"prompt": CHAT[1:]}], source
    row = {"prompt": [{"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"a": None}}]}]}
    assert load(tmp_path, json.dumps(row), "a.jsonl") == [row]


@pytest.mark.parametrize("wrap", [partial, lambda reward: wraps(reward)(lambda **columns: reward(**columns))])
def test_a_built_in_reward_is_checked_under_a_wrapper(wrap):
    rows = {"line 2": {"reward_model.ground_truth": "7"}}
    match_reward_columns(rows, [wrap(exact_match)], "a.csv")
    assert rows["line 2"]["reward_model"] == {"ground_truth": "7"}
    with pytest.raises(ValueError, match="no such column"):
        match_reward_columns({"line 2": {}}, [wrap(exact_match)], "a.csv")
    match_reward_columns({"line 2": {}}, [wrap(partial(exact_match, answer=["7"]))], "a.csv")
