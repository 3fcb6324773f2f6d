"""The configs as TRL's scripts build them: by `TrlParser` or `HfArgumentParser`, from flags or from YAML."""

import pytest
import yaml
from transformers import HfArgumentParser
from trl import TrlParser

import reference
from neuron_impl import NeuronGRPOConfig, NeuronRLOOConfig

CONFIGS = [NeuronGRPOConfig, NeuronRLOOConfig, reference.GRPOConfig, reference.RLOOConfig]
FLAGS = """
--output_dir out --use_cpu --bf16 --learning_rate 1e-5 --save_strategy no --reward_weights 1 0.5 --max_prompt_length 9
--protected_tokens 1 2 --chat_template_kwargs {"enable_thinking":false} --lr_scheduler_kwargs {"min_lr":1e-7}
--resume_from_checkpoint out/checkpoint-1
""".split()  # noqa: SIM905
OPTIONS = {
    **{"output_dir": "out", "use_cpu": True, "bf16": True, "learning_rate": 1e-5, "save_strategy": "no"},
    **{"reward_weights": [1, 0.5], "max_prompt_length": 9, "protected_tokens": [1, 2]},
    **{"chat_template_kwargs": {"enable_thinking": False}, "lr_scheduler_kwargs": {"min_lr": 1e-7}},
    "resume_from_checkpoint": "out/checkpoint-1",
}


def from_flags(config_class, flags, parser=TrlParser):
    return parser((config_class,)).parse_args_into_dataclasses(flags)[0]


@pytest.mark.parametrize("parser", [TrlParser, HfArgumentParser])
@pytest.mark.parametrize("config_class", CONFIGS)
def test_flags_give_the_config_that_arguments_give(config_class, parser):
    assert from_flags(config_class, [], parser) == config_class()
    assert from_flags(config_class, FLAGS, parser) == config_class(**OPTIONS)
    assert "--max_prompt_length" in parser((config_class,)).format_help()


@pytest.mark.parametrize("config_class", CONFIGS)
def test_yaml_gives_the_config_that_arguments_give(config_class, tmp_path):
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(OPTIONS))
    assert HfArgumentParser((config_class,)).parse_yaml_file(file) == (config_class(**OPTIONS),)
    (found,) = TrlParser((config_class,)).parse_args_and_config(["--config", str(file), "--seed", "7"])
    assert found == config_class(**OPTIONS, seed=7)


@pytest.mark.parametrize("config_class", [NeuronRLOOConfig, reference.RLOOConfig])
def test_a_range_is_two_values(config_class):
    assert from_flags(config_class, ["--reward_clip_range", "-1", "1"]).reward_clip_range == [-1, 1]


@pytest.mark.parametrize("config_class", [NeuronGRPOConfig, reference.GRPOConfig])
@pytest.mark.parametrize("text", ["{enable_thinking: false}", "[1]"])
def test_a_dict_that_is_not_json_is_named(config_class, text):
    with pytest.raises(ValueError, match=r"^chat_template_kwargs=.*(JSON|a dict)"):
        from_flags(config_class, ["--chat_template_kwargs", text])


def test_json_for_a_refused_option_is_judged_by_what_it_says():
    assert from_flags(NeuronGRPOConfig, ["--generation_kwargs", "{}"]).generation_kwargs == {}
    with pytest.raises(ValueError, match="num_beams=2 in generation_kwargs is not supported"):
        from_flags(NeuronGRPOConfig, ["--generation_kwargs", '{"num_beams": 2}'])
