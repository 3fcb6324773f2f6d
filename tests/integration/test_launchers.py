"""The real launchers, with the example and the command."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import evidence
from on_ranks import command_gets_sigterm, error_of, on_ranks, run_script
from peft import PeftModel
from transformers import AutoModelForCausalLM

from conformance.fixtures.models import build_model, build_tokenizer
from grpo_cli.train import main
from scenarios.kinds import Model

EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp_lora.py"
LIKE_QWEN = Model("qwen2").but(
    hidden_size=112,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    max_position_embeddings=1024,
)


def write_rows(folder, count):
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"w{7 + n} w9"}) + "\n" for n in range(count)))


@pytest.fixture
def folder(tmp_path):
    build_model(LIKE_QWEN).bfloat16().save_pretrained(tmp_path / "model")
    build_tokenizer().save_pretrained(tmp_path / "model")
    write_rows(tmp_path, 4)
    return tmp_path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def start(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name not in ("USE_TORCH_XLA", "PJRT_DEVICE")}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment |= {"HF_HOME": str(folder / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen([sys.executable, "-m", *map(str, command)], cwd=folder, env=environment, **output)


@pytest.mark.parametrize("count", [2, evidence(4)])
@pytest.mark.evidence
def test_the_example_trains_on_several_processes(count, folder):
    write_rows(folder, count)  # One rollout in each epoch
    launcher = [
        "accelerate.commands.launch",
        "--use_fsdp",
        "--num_processes",
        count,
        "--main_process_port",
        free_port(),
    ]
    process = start(folder, *launcher, EXAMPLE, "model", "rows.jsonl")
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert len(re.findall(r"step (\d+)/\1 ", output)) == 1
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "model"), folder / "fsdp-lora")
    trained = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    assert len(trained) == 14
    assert all(weight.abs().sum(1).all() for weight in trained)  # In the rows of every rank


def test_with_tp_plan_every_rank_names_the_line_to_remove(folder):
    script = EXAMPLE.read_text().replace('torch_dtype="auto"', 'torch_dtype="auto", tp_plan="auto"')
    (folder / "script.py").write_text(script)
    environment = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    for error in on_ranks(4, error_of, run_script, folder, **environment):
        assert error.startswith('ValueError: The model is already split across devices. Remove tp_plan="auto"')


def test_the_command_trains_on_two_hosts_and_saves_when_a_reward_fails(folder):
    (folder / "rewards.py").write_text(
        "import os\n"
        "def length(completions, trainer_state, **_):\n"
        "    assert (os.environ['RANK'], trainer_state.global_step) != ('1', 1), 'the judge is down'\n"
        "    return list(map(len, completions))\n"
    )
    launcher = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    train = ["-m", "grpo_cli.train", "--model=model", "--data=rows.jsonl", "--reward=rewards.py:length", "--lora_r=2"]
    train += ["--fsdp", "--max_completion_length=4", "--output_dir=out"]
    hosts = [start(folder, *launcher, f"--node-rank={rank}", *train) for rank in range(2)]
    first, second = (host.communicate(timeout=400)[0] for host in hosts)
    assert all(host.returncode for host in hosts)
    assert "FSDP over 2" in first, first
    assert "the judge is down" in first
    assert "the judge is down" in second
    assert "Saved the adapter after step 1" in first
    assert (folder / "out" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("impl", ["neuron", "reference"])
def test_sigterm_to_one_rank_saves_the_run(impl, folder):
    (folder / "rewards.py").write_text(
        "import os, signal\n"
        "def stop(completions, trainer_state, **_):\n"
        "    if (os.environ['RANK'], trainer_state.global_step) == ('1', 1):\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "    return list(map(len, completions))\n"
    )
    assert on_ranks(2, command_gets_sigterm, folder, impl) == [130, 130]
    assert len((folder / "trainer_output" / "log.jsonl").read_text().splitlines()) == 2
    assert (folder / "trainer_output" / "model.safetensors").exists()


@pytest.mark.parametrize("impl", ["neuron", evidence("reference")])
def test_sigterm_to_the_whole_job_takes_back_rewards_whose_subprocesses_it_may_have_ended(impl, folder):
    (folder / "rewards.py").write_text(
        "import signal\n"
        "def stop(completions, trainer_state, **_):\n"
        "    if trainer_state.global_step == 1:\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "    return list(map(len, completions))\n"
    )
    assert on_ranks(2, command_gets_sigterm, folder, impl) == [130, 130]
    assert [path.name for path in (folder / "trainer_output").glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_dry_run_needs_only_the_config(folder, capsys):
    weights = 4 * sum(weight.numel() for weight in build_model(LIKE_QWEN).parameters())
    (folder / "model" / "model.safetensors").unlink()
    assert main(["--model", str(folder / "model"), "--dry_run", "--devices", "2", "--fsdp"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["weights", f"{weights / 2 / 2**20:.1f}", "MiB"] in lines
    assert ["optimizer", "state", f"{weights / 2**20:.1f}", "MiB"] in lines
    assert main(["--model", str(folder / "model"), "--dry_run", "--devices", "4", "--tensor_parallel_size", "4"]) == 2
    assert "num_attention_heads=14 or num_key_value_heads=2" in capsys.readouterr().err
