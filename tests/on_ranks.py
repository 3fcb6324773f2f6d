"""What the ranks of the sharding tests run. Each function is called in every process."""

import io
import os
import runpy
import signal
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import agents
import datasets
import torch
from helpers import ROWS, neuron_trainer, reference_trainer, varied
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

import conformance
from conformance.api.tensors import copies
from conformance.fixtures.models import build_model
from conformance.launch.distributed import environments_for
from conformance.launch.processes import run_in_processes
from reference.sampling import generate
from scenarios.kinds import Model
from scenarios.runs import BASE

TIED = Model("qwen2").but(tie_word_embeddings=True)
SGD = {"optim": "sgd", "learning_rate": 0.25, "lr_scheduler_type": "constant", "beta": 0.1}


def on_ranks(count, function, *arguments, **environment):
    environments = environments_for(BASE.but(devices=count), SimpleNamespace())
    return run_in_processes(function, arguments, [each | environment for each in environments])


def rank():
    return int(os.environ.get("RANK", 0))


def lora(modules_to_save=("norm",)):
    return LoraConfig(r=4, target_modules="all-linear", modules_to_save=list(modules_to_save), init_lora_weights=False)


def outcome(trainer):
    return copies(dict(trainer.model.named_parameters())), trainer.state.log_history


def train(options, model=TIED, peft_config=None, resume=None):
    model = model if isinstance(model, str) else build_model(model)
    extras = {"peft_config": peft_config, "eval_dataset": ROWS[:5]}
    trainer = neuron_trainer(SGD | options, model=model, **extras)
    trainer.train(resume)
    trainer.evaluate()
    return *outcome(trainer), {weight.dtype for weight in trainer.model.parameters() if not weight.requires_grad}


def train_on_episodes(impl, options, failing_rank=None):
    def look(words):
        if rank() == failing_rank:
            return [{"type": "image"}]
        time.sleep(0.15 * rank())  # So the ranks ask the server at other times.
        return agents.look(words)

    options = SGD | {"max_completion_length": 30, "max_tool_calling_iterations": 2} | options
    trainer = agents.agent(impl, options, tools=[agents.as_look(look)])
    return error_of(trainer.train) or outcome(trainer)


def train_reference(options, model=TIED):
    trainer = reference_trainer(SGD | options, model=build_model(model), peft_config=lora())
    trainer.train()
    return outcome(trainer)


def record_training(build, options, folder):
    options = options | {"beta": 0.1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    conformance.record(trainer := build(options, model=build_model(TIED), peft_config=lora()), folder)
    trainer.train()


def train_own_adapter(build):
    model = build_model(TIED)
    torch.manual_seed(rank())
    model.lm_head.weight.data[10].normal_()
    trainer = build(SGD | {"per_device_train_batch_size": 4}, model=get_peft_model(model, lora()))
    trainer.train()
    return outcome(trainer)[0]


def one_rank_finishes_at_once(build):
    """Rank 0 takes every token for a stop."""
    trainer = build({"fsdp": True, "per_device_train_batch_size": 4, "max_completion_length": 40})
    lengths, stop_ids = [], set() if rank() else set(range(61))
    if build is reference_trainer:
        owner, sample = trainer, partial(generate, trainer.model, trainer.args, stop_ids)
    else:
        owner, sample = trainer.generator, replace(trainer.generator.sampler, stop_ids=stop_ids)

    def noted(*args):
        completions = sample(*args)
        lengths.append(len(completions[0]))
        return completions

    owner.sampler = noted
    trainer.train()
    return lengths


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def refusal(options, model=TIED, other_rows=False):
    rows = ROWS[::-1] if other_rows and rank() else ROWS
    return error_of(lambda: neuron_trainer(options, model=build_model(model), rows=rows).train())


def reward_fails_once(folder):
    def reward(trainer_state, **arguments):
        if rank() == 1 and trainer_state.global_step == 1 and not failed:
            failed.append(True)
            raise KeyError("the judge is down")
        return varied(**arguments)

    failed, trainer = [], neuron_trainer({"fsdp": True}, reward)
    error = error_of(trainer.train)
    trainer.save_model(folder)
    return error, trainer.train().global_step


def only_one_rank_says_stop():
    class Stop(TrainerCallback):
        def on_log(self, args, state, control, **_):
            control.should_training_stop = rank() == 1

    return neuron_trainer({"fsdp": True, "max_steps": 3}, callbacks=[Stop()]).train().global_step


def rank_1_fails(how, seconds=None):
    from grpo_runtime import watchdog
    from neuron_impl.parallel import heartbeat

    class Fail(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            if rank() == 1 and how == "raises and lingers":
                raise MemoryError("out of memory on purpose")
            if rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL if how == "is killed" else signal.SIGSTOP)

    if seconds:
        heartbeat.GRACE = heartbeat.GRACE_AFTER_ERROR = watchdog.SILENCE = seconds
    if how in ("falls silent", "is never heard"):
        watchdog.process_space = lambda: f"host {rank()}"
    if how == "is never heard" and os.environ["RANK"] == "1":
        watchdog.Watchdog.beat = lambda *_: None
    try:
        neuron_trainer({"fsdp": True}, callbacks=[Fail()]).train()
    except MemoryError:
        time.sleep(600)


def sample_under_spmd():
    options = {"backend": "xla", "spmd_devices": 2, "fsdp": True, "per_device_train_batch_size": 4}
    trainer = neuron_trainer(options, model=build_model(TIED))
    trainer.loop.rollouts.generate()
    return sum(weight.nbytes for weight in trainer.model.parameters())


def sample_into_a_wide_cache():
    model = build_model(Model().but(head_dim=256, max_position_embeddings=256))
    trainer = neuron_trainer({"backend": "xla", "max_completion_length": 128}, model=model)
    trainer.generator.sampler.warm_up(4)
    return 4 * 8 * model.config.num_key_value_heads * 128 * 256


def run_memory_benchmark(*flags):
    sys.argv[1:] = flags
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_module("benchmarks.memory", run_name="__main__")
    return int(output.getvalue())


def run_script(folder):
    os.chdir(folder)
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    sys.argv[1:] = "model", "rows.jsonl"
    runpy.run_path("script.py")


def generate_in_a_rollout_func(build):
    def rollout_func(prompts, trainer):
        ids = torch.tensor([[7, 8]] * len(prompts))
        sampled.append(trainer.model.generate(input_ids=ids, do_sample=True, max_new_tokens=6)[:, 2:].tolist())
        return {"prompt_ids": ids.tolist(), "completion_ids": sampled[-1], "logprobs": None}

    sampled, options = [], {"fsdp": True, "per_device_train_batch_size": 2}
    trainer = build(options, peft_config=lora(), rollout_func=rollout_func)
    trainer.train()
    if build is neuron_trainer:
        trainer.model.generate(input_ids=torch.tensor([[7, 8]]), max_new_tokens=2 + 3 * rank())
    return sampled


def only_rank_0_saves(folder):
    trainer = neuron_trainer({"fsdp": True})
    return error_of(trainer.accelerator.wait_for_everyone) if rank() else error_of(trainer.save_model, folder)


def each_rank_samples_its_own():
    def sampler(prompt_ids, seeds):
        return [[7 + rank()]] * len(seeds)

    return error_of(neuron_trainer({"tensor_parallel_size": 2}, sampler=sampler).train)


def command_gets_sigterm(folder, impl):
    from grpo_cli.train import main

    os.chdir(folder)
    flags = ["--model=model", "--data=rows.jsonl", "--reward=rewards.py:stop", "--max_completion_length=2", "--fsdp"]
    return main([*flags, f"--impl={impl}", "--max_steps=5"])
