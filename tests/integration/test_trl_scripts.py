"""Scripts that were written for TRL, with nothing changed but what their imports give."""

import json
import runpy
import sys
from dataclasses import field, make_dataclass
from functools import partial

import agents
import pytest
import trl
from helpers import ROWS, varied
from peft import AutoPeftModelForCausalLM, LoraConfig
from scripts import trained_by_both
from transformers import AutoModelForCausalLM, AutoTokenizer

import neuron_impl
from conformance.fixtures.models import saved_model
from scenarios.generated.runs import run_of
from scenarios.kinds import Model

RUN = """
dataset_name: data
reward_funcs: [helpers.varied]
use_peft: true
lora_r: 2
learning_rate: 1e-2
max_completion_length: 6
save_strategy: "no"
report_to: none
"""


@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO"])
def test_a_script_of_trls_trains_from_yaml_and_flags(algorithm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.json").write_text(json.dumps(ROWS))
    (tmp_path / "run.yaml").write_text(RUN)
    for name in (f"{algorithm}Config", f"{algorithm}Trainer"):
        monkeypatch.setitem(vars(trl), name, getattr(neuron_impl, f"Neuron{name}"))
    flags = "--config run.yaml --output_dir out --max_steps 2 --backend eager --use_cpu --model_name_or_path"
    monkeypatch.setattr(sys, "argv", ["script.py", *flags.split(), saved_model(Model())[0]])
    monkeypatch.setattr(sys, "path", list(sys.path))  # The script adds to it.
    runpy.run_module(f"trl.scripts.{algorithm.lower()}", run_name="__main__")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


# One script for each pattern of the public examples. The QLoRA one is in tests/quantized.


def by_name(spec=None):
    return saved_model(spec or Model())[0]


def reasoning_with_lora(build, config_class, options):
    """The cookbook's notebooks: several rewards, an adapter, and options that change nothing."""
    extra = {"remove_unused_columns": False, "log_level": "warning", "gradient_checkpointing": True, "warmup_steps": 1}
    rewards = [
        varied,
        lambda completions, answer, **_: [len(text) % 2 + n for text, n in zip(completions, answer, strict=True)],
    ]
    config = config_class(**options | extra | {"max_steps": 3, "reward_weights": [1.0, 0.5], "beta": 0.04})
    return build(by_name(), rewards, config, peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def gspo(build, config_class, options):
    sequence = {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2, "epsilon": 3e-4}
    return build(by_name(), varied, config_class(**options | sequence | {"epsilon_high": 4e-4}))


def open_r1(build, config_class, options):
    """A model and a tokenizer that the script has loaded, and a config that it has extended."""
    recipe = make_dataclass("Recipe", [("system_prompt", str, field(default="Think."))], bases=(config_class,))
    extra = {
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "lr_scheduler_type": "cosine",
        "logging_first_step": True,
    }
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    model, tokenizer = AutoModelForCausalLM.from_pretrained(by_name()), AutoTokenizer.from_pretrained(by_name())
    return build(model, varied, recipe(**options | extra | batches), processing_class=tokenizer)


def mixture_of_experts(build, config_class, options):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.5}
    return build(by_name(Model("qwen3_moe").but(**experts)), varied, config_class(**options))


def hybrid_layers(build, config_class, options):
    return build(by_name(run_of({"family": "qwen3.5"}).model), varied, config_class(**options | {"max_steps": 1}))


def agent(build, config_class, options, **arguments):
    config = config_class(**options | {"max_completion_length": 40, "max_tool_calling_iterations": 2})
    return build(agents.model(), agents.by_length, config, processing_class=agents.tokenizer(), **arguments)


class Maze:
    def reset(self, **_):
        self.moves = 0
        return " f"

    def look(self, words: str) -> str:
        """Look.

        Args:
            words: What for.
        """
        self.moves += 1
        if not words:
            raise ValueError("a")
        return "b " * self.moves

    def get_reward(self):
        return -self.moves


class Echo:
    def reset(self, **_):
        return "g g"


ROUTED = [{"environment": name} for name in ("maze", "echo")] * 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("script", "where"),
    [
        (reasoning_with_lora, {}),
        (gspo, {}),
        (open_r1, {}),
        (reasoning_with_lora, {"algorithm": "RLOO"}),
        (mixture_of_experts, {}),
        (hybrid_layers, {"rows": [{"prompt": "the sum of"}, {"prompt": "add ten to one and two"}]}),
        (partial(agent, tools=[agents.look]), {"rows": agents.ROWS}),
        (partial(agent, environment_factory=Maze), {"rows": None}),
        (partial(agent, environment_factory={"maze": Maze, "echo": Echo}), {"rows": ROUTED}),
    ],
    ids=["reasoning", "gspo", "open-r1", "rloo", "experts", "hybrid", "tools", "environment", "environments"],
)
def test_a_script_takes_the_update_of_trl(script, where):
    assert trained_by_both(script, **where) < 1e-4
