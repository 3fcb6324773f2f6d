"""The scripts that TRL ships, with nothing changed but what their imports give."""

import json
import runpy
import sys

import pytest
import trl
from helpers import ROWS
from peft import AutoPeftModelForCausalLM

import neuron_impl
from conformance.fixtures.models import saved_model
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
