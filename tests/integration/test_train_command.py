import json
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import ROWS
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from conformance.fixtures.models import saved_model
from grpo_cli.train import main
from scenarios.kinds import Model

REWARDS = """
def varied(completion_ids, answer, **_):
    return [sum(ids) % 7 for ids in completion_ids]

def preempted(trainer_state, **arguments):
    if trainer_state.global_step:
        __import__("signal").raise_signal(15)
    return varied(**arguments)

def breaks_later(trainer_state, **arguments):
    return [1 / (1 - trainer_state.global_step) * value for value in varied(**arguments)]
"""
LINES = "".join(json.dumps({"question": row["prompt"], "answer": row["answer"]}) + "\n" for row in ROWS)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "data.jsonl").write_text(LINES)
    (tmp_path / "run.yaml").write_text(
        f"model: {saved_model(Model())[0]}\ndata: data.jsonl\nreward: rewards.py:varied\nprompt_column: question\n"
        "learning_rate: 1e-2\nmax_steps: 9\nmax_completion_length: 6\noutput_dir: out\nuse_cpu: true\n"
    )
    return lambda *flags: main(["--config", "run.yaml", "--max_steps", "2", *flags])


@pytest.mark.parametrize("flags", [["--impl", "reference"], ["--backend", "xla"], ["--backend=eager", "--chat"]])
def test_it_saves_an_adapter_that_peft_loads(train, flags, tmp_path, capsys):
    assert train("--lora_r", "2", *flags) == 0
    assert "step 2/2" in capsys.readouterr().out
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert json.loads((tmp_path / "out/log.jsonl").read_text().splitlines()[0])["learning_rate"] == 0.01


@pytest.mark.parametrize("impl", ["reference", "neuron"])
def test_an_error_mid_run_keeps_the_steps_taken(train, impl, tmp_path, capsys):
    assert train("--impl", impl, "--reward", "rewards.py:breaks_later") == 1
    assert "'breaks_later' raised ZeroDivisionError" in capsys.readouterr().err
    saved = (tmp_path / "out/model.safetensors").read_bytes()
    assert train("--impl", impl) == 2
    assert "already holds a model" in capsys.readouterr().err
    assert (tmp_path / "out/model.safetensors").read_bytes() == saved


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--learning_rat", "1"], "Did you mean learning_rate?"),
        (["--learning_rate", "fast"], "learning_rate='fast'"),
        (["--learning_rate"], "learning_rate=True"),
        (["--max_steps", "2.5"], "max_steps=2.5"),
        (["--reward_weights", "true"], "reward_weights=True"),
        (["--lora_alpha", "4"], "need --lora_r"),
        (["--devices", "2"], "--devices is for --dry_run"),
        (["--data_config", "main"], "--data_config is for a dataset"),
        (["--use_vllm", "--vllm_server_base_url", "nowhere"], "vllm_server_base_url"),
        (["--impl", "reference", "--backend", "xla"], "--impl reference has no option 'backend'"),
        (["--prompt_column", "text"], "line 1: there is no column 'text'"),
        (["--data", "none.jsonl"], "There is no file none.jsonl"),
        (["--data", "rewards.py"], "not in a format"),
        (["--reward", "rewards.py"], "FILE.py:FUNCTION"),
        (["--reward", "rewards.py:nope"], "It has: varied, preempted, breaks_later"),
        (["--eval_split", "test"], "--eval_split is for a dataset"),
        (["--chat", "false", "--max_steps", "2e0", "--lora-r", "0"], "lora_r=0"),
        (["--lora_r", "0"], "lora_r=0 is not supported: set it to a whole number of at least 1"),
        (["--output_dir", "data.jsonl"], "Nothing can be saved"),
        (["--model", "./no-such-model"], "There is no folder"),
        (["--lr_scheduler_kwargs", '{"foo": 1}'], "foo"),
        (["--eval_strategy", "steps"], "nothing to evaluate on"),
    ],
)
def test_bad_input_is_named(train, flags, message, capsys):
    assert train(*flags) == 2
    assert message in capsys.readouterr().err


def test_sigterm_keeps_the_steps_taken(train, tmp_path):
    assert train("--reward", "rewards.py:preempted") == 130
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_run_is_resumed_in_its_own_folder(train, tmp_path, capsys):
    assert train("--loss_type", "sapo", "--entropy_coef", "1e-2") == 0
    assert train("--resume_from_checkpoint", "--max_steps", "3", "--num_generations", "4") == 2
    assert "trained with num_generations=8, not 4" in capsys.readouterr().err
    assert train("--resume_from_checkpoint", "--max_steps", "3") == 0
    log = [json.loads(line) for line in (tmp_path / "out/log.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in log if "loss" in entry] == [1, 2, 3]


def test_the_gsm8k_example_runs_on_data_of_its_form(train, tmp_path, capsys):
    for split in ("train", "test"):
        rows = [{"question": row["prompt"], "answer": f"1+1=2\n#### {row['answer']}"} for row in ROWS]
        Dataset.from_list(rows).to_parquet(tmp_path / f"gsm8k/{split}.parquet")
    example = [
        "--config",
        str(Path(__file__).parents[2] / "examples/gsm8k.yaml"),
        "--model",
        saved_model(Model())[0],
    ]
    small = "--data gsm8k --data_config default --max_completion_length 6 --max_steps 2 --backend eager"
    assert main([*example, *small.split(), "--per_device_train_batch_size", "8"]) == 0
    assert "eval_pass@8" in capsys.readouterr().out
    assert next((tmp_path / "runs/gsm8k").rglob("events.*"))


@pytest.mark.parametrize(("flags", "tokens"), [([], 300), (["--chat"], 304)])
def test_a_prompt_beyond_the_context_is_refused_before_the_weights_load(
    train, flags, tokens, tmp_path, capsys, monkeypatch
):
    monkeypatch.delattr("neuron_impl.trainer.build.load_model")
    (tmp_path / "data.jsonl").write_text(LINES + json.dumps({"question": "w9 " * 300, "answer": 1}))
    assert train(*flags) == 2
    assert f"data.jsonl, line 7: the prompt has {tokens} tokens" in capsys.readouterr().err


def test_a_short_prompt_is_tokenised_once_before_training(train, monkeypatch):
    kind, texts = type(AutoTokenizer.from_pretrained(saved_model(Model())[0])), []
    tokenize = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, text, **more: texts.append(text) or tokenize(self, text, **more))
    monkeypatch.setattr("grpo_cli.train.train_and_save", lambda *_, **__: 0)
    assert train("--backend", "eager") == 0
    assert texts == [row["prompt"] for row in ROWS]


@pytest.mark.parametrize(("impl", "name"), [("neuron", "verl.parquet"), ("reference", "verl.csv")])
def test_data_in_verls_layout_is_scored_by_the_built_in_rewards(train, impl, name, tmp_path, monkeypatch):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "system", "content": "w9"}, {"role": "user", "content": row["prompt"]}],
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": {"index": row["answer"]},
        }
        for row, truth in zip(ROWS, ["12", "12", "12", "13"], strict=False)
    ]
    (Dataset.to_csv if name.endswith("csv") else Dataset.to_parquet)(Dataset.from_list(rows), tmp_path / name)
    # Every completion reads "12", which this vocabulary lacks.
    kind = type(AutoTokenizer.from_pretrained(saved_model(Model())[0]))
    monkeypatch.setattr(kind, "batch_decode", lambda self, ids, **_: ["12"] * len(ids))
    flags = f"--impl {impl} --data {name} --prompt_column prompt --reward exact_match math_answer --max_steps 1"
    assert train(*flags.split(), "--num_generations", "2", *["--backend=eager"] * (impl == "neuron")) == 0
    log = json.loads((tmp_path / "out/log.jsonl").read_text().splitlines()[0])
    assert (log["rewards/exact_match/mean"], log["rewards/math_answer/mean"]) == (0.75, 0.75)


def test_a_chat_that_its_template_refuses_is_named_with_its_line(train, tmp_path, capsys):
    template = json.dumps({"chat_template": "{{ raise_exception('No user turns.') }}"})
    assert train("--chat", "--chat_template_kwargs", template) == 2
    assert "data.jsonl, line 1: the prompt does not fit the chat template" in capsys.readouterr().err


def test_a_reward_file_that_changes_directory_does_not_move_the_run(train, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/moves.py").write_text(f"import os\nos.chdir('sub')\n{REWARDS}")
    with pytest.warns(UserWarning, match="moves.py changes the working directory"):
        assert train("--impl", "reference", "--reward", "sub/moves.py:varied", "rewards.py:varied") == 0
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize("impl", ["reference", "neuron"])
def test_what_a_trainer_says_of_a_row_has_its_file_and_line(train, impl, tmp_path, capsys):
    chat = [{"role": "user", "content": "w10"}, {"role": "assistant", "content": "w11"}]
    (tmp_path / "data.jsonl").write_text(f"\n{json.dumps({'question': chat, 'answer': '1'})}\n{LINES}")
    with pytest.warns(UserWarning, match="data.jsonl, line 2: the row ends on an assistant's turn"):
        assert train("--impl", impl) == 0
    (tmp_path / "data.jsonl").write_text(f"\n{json.dumps({'question': 'w10', 'answer': '1', 'image': 'a'})}\n{LINES}")
    assert train("--impl", impl, "--output_dir", "other") == 2
    assert "data.jsonl, line 2: the row has an 'image' column" in capsys.readouterr().err
