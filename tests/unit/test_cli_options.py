"""Flags and YAML, as they reach a trainer's config."""

from pathlib import Path

import pytest

from grpo_cli.errors import BadInput
from grpo_cli.inputs.coercion import coerce_options
from grpo_cli.inputs.options import read_config, read_flags
from grpo_cli.train import read_options
from neuron_impl import NeuronGRPOConfig
from reference import GRPOConfig


def from_yaml(folder, text):
    (folder / "run.yaml").write_text(text, encoding="utf-8")
    return read_config(folder / "run.yaml")


def test_flags_take_the_types_of_their_fields():
    words = (
        "--learning-rate 1e-5 --beta=0 --bf16 --shuffle_dataset false --save_strategy no --output_dir 2024 --min_p None"
    )
    words += ' --row_buckets 64 128 --reward_weights -1 --scale_rewards none --lr_scheduler_kwargs {"min_lr":1e-7}'
    assert coerce_options(read_flags(words.split()), NeuronGRPOConfig, [], "") == {
        **{"learning_rate": 1e-5, "beta": 0, "bf16": True, "shuffle_dataset": False, "save_strategy": "no"},
        **{"output_dir": "2024", "min_p": None, "row_buckets": [64, 128], "reward_weights": [-1]},
        **{"scale_rewards": "none", "lr_scheduler_kwargs": {"min_lr": 1e-7}},
    }


@pytest.mark.parametrize("config_class", [NeuronGRPOConfig, GRPOConfig])
@pytest.mark.parametrize(
    ("name", "spelling", "expected"),
    [
        ("learning_rate", "1e-6", 1e-6),
        ("learning_rate", "1.0E-6", 1e-6),
        ("beta", "0", 0),
        ("max_steps", "1_000", 1000),
        ("max_steps", "1e3", 1000),
        ("max_steps", "2.0", 2),
        *(("use_cpu", word, True) for word in ("true", "True", "yes", "on")),
        *(("shuffle_dataset", word, False) for word in ("false", "FALSE", "no", "off")),
        *(("max_prompt_length", word, None) for word in ("None", "null", "~")),
        ("max_grad_norm", "null", None),
        ("save_steps", "0.25", 0.25),
        ("save_strategy", "no", "no"),
        ("scale_rewards", "none", "none"),
        ("scale_rewards", "false", False),
        ("fsdp", "true", True),
        ("resume_from_checkpoint", "true", True),
        ("resume_from_checkpoint", "~/run", str(Path.home() / "run")),
        ("output_dir", "1.10", "1.10"),
        ("output_dir", "2026-01-31", "2026-01-31"),
        ("vllm_sync_dir", "2026", "2026"),
        ("protected_tokens", "1", [1]),
        ("reward_weights", "[1, 2e-1]", [1, 0.2]),
        ("lr_scheduler_kwargs", '{"min_lr": 1e-7}', {"min_lr": 1e-7}),
        ("chat_template_kwargs", "{enable_thinking: false}", {"enable_thinking": False}),
        ("chat_template_kwargs", "None", None),
    ],
)
def test_a_spelling_means_the_same_as_a_flag_and_in_yaml(config_class, name, spelling, expected, tmp_path):
    for options in (read_flags([f"--{name}", spelling]), from_yaml(tmp_path, f"{name}: {spelling}")):
        assert repr(coerce_options(options, config_class, [], "")) == repr({name: expected})


def test_a_number_in_quotes_is_a_number(tmp_path):
    options = from_yaml(tmp_path, "max_steps: '10'\nlearning_rate: '1e-6'\nrow_buckets: ['64', 128]")
    expected = {"max_steps": 10, "learning_rate": 1e-6, "row_buckets": [64, 128]}
    assert coerce_options(options, NeuronGRPOConfig, [], "") == expected
    from_yaml(tmp_path, "model: a/b\ndry_run: 'true'\nlora_r: '16'")
    run, _ = read_options([f"--config={tmp_path / 'run.yaml'}"])
    assert (run.dry_run, run.lora_r) == (True, 16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("loss_type: no", "loss_type needs a value in words"),
        ("row_buckets: '[64'", "The value of row_buckets"),
        ("beta: 0\nbeta: 1", "sets beta more than once, on lines 1 and 2"),
        ("beta: 0\nrun_name: 2026-13-01", r"(?s)run\.yaml.*month must be.*line 2"),
        ("beta: &a [*a]", r"(?s)run\.yaml.*an alias is inside the value.*line 1"),
        pytest.param(f"beta: 0\nseed: {'[' * 600}", r"(?s)run\.yaml.*nested too deeply.*line 2", id="deep"),
        ("beta: 0\nseed:\xa01\ntop_k: 2", "no-break spaces"),
        ("- beta", "must map option names to values"),
    ],
)
def test_bad_yaml_is_named(text, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        coerce_options(from_yaml(tmp_path, text), NeuronGRPOConfig, [], "")


@pytest.mark.parametrize(
    ("text", "message"),
    [("chat: maybe", "chat='maybe'"), ("lora_r: true", "lora_r=True"), ("impl: trl", "one of 'neuron', 'reference'")],
)
def test_a_file_is_held_to_the_rules_of_the_commands_flags(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_options([f"--config={tmp_path / 'run.yaml'}", "--model=a/b", "--data=a.csv", "--reward=length"])


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merges"])
def test_aliases_that_multiply_are_refused_before_they_are_expanded(form, tmp_path):
    """Six levels are over the limit, and few enough to fail, and not fill the memory, if it is ever lost."""
    levels = [f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * 9)) for n in range(6)]
    lines = ["a0: &a0 {x: 1}", *levels]
    with pytest.raises(BadInput, match=r"(?s)run\.yaml.*aliases repeat more than 1,000,000 characters.*line 7"):
        from_yaml(tmp_path, "\n".join(lines))
    with pytest.raises(BadInput, match=r"(?s)chat_template_kwargs.*aliases repeat"):
        coerce_options({"chat_template_kwargs": "\n".join(lines)}, GRPOConfig, [], "")


def test_ordinary_aliases_and_merges_are_read(tmp_path):
    found = from_yaml(tmp_path, "<<: {seed: 1, beta: 0}\nepsilon: &e 0.1\nepsilon_high: *e\nseed: 2\noutput-dir: 1.10")
    assert found == {"seed": 2, "beta": 0, "epsilon": 0.1, "epsilon_high": 0.1, "output_dir": "1.10"}
