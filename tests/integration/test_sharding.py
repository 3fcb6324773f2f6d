"""Beyond the scenarios: real sampling and evaluation, other numbers of ranks, loading, and failures."""

import math
import os
import re
from functools import partial

import agents
import on_ranks as each
import pytest
import torch
from helpers import evidence, neuron_trainer, reference_trainer
from on_ranks import TIED, on_ranks
from served import server
from transformers import AutoModelForCausalLM

from conformance.api.results import Crash
from conformance.fixtures.models import build_model
from conformance.launch.processes import run_in_processes
from neuron_impl import NeuronGRPOConfig
from neuron_impl.backends import open_backend
from neuron_impl.parallel.collectives import XlaCollectives
from neuron_impl.topology import Topology
from scenarios.kinds import Model

TRAINERS = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])
# These take a statistic over a micro-batch, which here spans the ranks
BY_MICRO_BATCH = {"loss_type": "bnpo", "entropy_coef": 0.05, "num_iterations": 2}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
EXPERTS = Model("qwen3_moe").but(
    num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, router_aux_loss_coef=0.5
)


def assert_same_run(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=2e-5)
    for log, right in zip(found[1], expected[1], strict=True):
        compared = [name for name in right if not re.search("time|second|padding|train_loss", name)]
        assert [log[name] for name in compared] == pytest.approx([right[name] for name in compared], abs=1e-4)


@pytest.mark.parametrize(
    ("count", "options", "model"),
    [
        (3, {"fsdp": True, "max_row_tokens": 24}, TIED),
        (4, {"fsdp": True, "tensor_parallel_size": 2, "activation_offloading": True}, Model("qwen3")),
        (2, {"tensor_parallel_size": 2}, Model("phi3")),
        evidence(4, {"tensor_parallel_size": 2}, Model("phi3")),
        (2, {"fsdp": True}, Model("lfm2").but(layer_types=("conv", "full_attention"))),
        (2, {"fsdp": True, "max_row_tokens": 24}, EXPERTS),
    ],
)
def test_ranks_sample_train_and_evaluate_as_one_process(count, options, model):
    dp_size, common = count // options.get("tensor_parallel_size", 1), BY_MICRO_BATCH | SYNCED
    sizes = {"per_device_train_batch_size": 12 // dp_size, "per_device_eval_batch_size": 6 // dp_size}
    expected = each.train(common | {name: size * dp_size for name, size in sizes.items()}, model)
    for found in on_ranks(count, each.train, common | sizes | options, model):
        assert_same_run(found, expected)


@pytest.mark.parametrize(
    ("impl", "layout", "is_served"),
    [
        ("eager", {"fsdp": True}, False),
        ("eager", {}, True),
        ("reference", {}, True),
        evidence("eager", {"tensor_parallel_size": 2}, True),
        evidence("reference", {"fsdp": True}, False),
    ],
)
def test_ranks_run_episodes_as_one_process(impl, layout, is_served, tmp_path):
    def trained(run, **options):
        with server(model=agents.model(), tokenizer=agents.tokenizer()) as served:
            return run(
                each.train_on_episodes, impl, {"output_dir": tmp_path, **(served if is_served else {})} | options
            )

    expected = trained(lambda function, *arguments: function(*arguments))
    size = 4 * layout.get("tensor_parallel_size", 1)
    assert_same_run(trained(partial(on_ranks, 2), per_device_train_batch_size=size, **layout)[1], expected)


def test_a_tool_that_ends_the_run_on_one_rank_ends_it_on_all_while_they_use_a_server(tmp_path):
    with server(model=agents.model(), tokenizer=agents.tokenizer()) as served:
        options = served | {"output_dir": tmp_path, "per_device_train_batch_size": 4}
        assert all(
            "only text is supported" in error for error in on_ranks(2, each.train_on_episodes, "eager", options, 1)
        )


def test_so_does_the_reference():
    expected = each.train_reference(BY_MICRO_BATCH | SYNCED | {"per_device_train_batch_size": 12})
    options = BY_MICRO_BATCH | SYNCED | {"per_device_train_batch_size": 4, "fsdp": True}
    assert_same_run(on_ranks(3, each.train_reference, options)[2], expected)


def test_the_reference_trains_modules_to_save_under_tensor_parallelism():
    """Among them are Qwen3's norms of each head, whose gradients are summed over the ranks."""
    found = on_ranks(2, each.train_reference, {"tensor_parallel_size": 2}, Model("qwen3"))
    assert_same_run(found[1], each.train_reference({}, Model("qwen3")))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_a_checkpoint_is_loaded_into_shards_as_into_one_process(stored, tmp_path):
    """Gemma computes a buffer in the type that it is loaded in, and a config may name the wrong type."""
    model = build_model(Model("gemma3_text")).to(stored)
    model.save_pretrained(tmp_path)
    model.config.dtype = "bfloat16"
    model.config.save_pretrained(tmp_path)
    expected = each.train({}, str(tmp_path), each.lora())
    environment = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    options = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    assert_same_run(on_ranks(2, each.train, options, str(tmp_path), each.lora(), **environment)[1], expected)


def test_a_frozen_base_stays_in_bf16_if_asked(tmp_path):
    build_model(TIED).save_pretrained(tmp_path)
    options = {"fsdp": True, "model_init_kwargs": {"dtype": "bfloat16"}, "bf16": True, "activation_offloading": True}
    _, log, frozen = on_ranks(2, each.train, options, str(tmp_path), each.lora(()))[0]
    assert frozen == {torch.bfloat16}
    assert 0 < log[1]["kl"] < math.inf


def test_a_run_goes_on_with_another_number_of_ranks(tmp_path):
    common = {"optim": "adamw_torch", "adam_epsilon": 0.03, "learning_rate": 0.05, "num_iterations": 2}
    common |= {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1}

    def on(count, **options):
        return (
            common | options | dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 12 // count)
        )

    expected = on_ranks(2, each.train, on(2, zero1=True))[0]
    assert_same_run(on_ranks(3, each.train, on(3, fsdp=True), TIED, None, str(tmp_path / "checkpoint-1"))[0], expected)
    assert_same_run(each.train(on(1), resume=str(tmp_path / "checkpoint-1")), expected)


@TRAINERS
def test_an_adapter_that_each_rank_drew_for_itself_is_rank_0s(build):
    torch.testing.assert_close(*on_ranks(2, each.train_own_adapter, build), rtol=0, atol=0)


@TRAINERS
def test_a_rank_that_finishes_sampling_early_holds_no_one_up(build):
    first, second = on_ranks(2, each.one_rank_finishes_at_once, build)
    assert max(first) <= 16
    assert second == [40, 40]


@TRAINERS
def test_a_rollout_func_may_generate_and_draws_its_own_samples_on_each_rank(build):
    first, second = on_ranks(2, each.generate_in_a_rollout_func, build)
    assert len(first) == 2
    assert first[0] != second[0]


def test_under_spmd_the_graph_that_decodes_gathers_no_weights(tmp_path):
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    (weight_bytes,) = run_in_processes(each.sample_under_spmd, (), [{"XLA_FLAGS": flags}])
    gathered = [
        sum(
            4 * math.prod(map(int, shape.split(",")))
            for shape in re.findall(r"= \w+\[([\d,]+)\]\S* all-gather\(", text)
        )
        for text in (path.read_text() for path in sorted(tmp_path.glob("*after_optimizations.txt")))
    ]
    _probe, once, prefill, each_token = gathered
    assert weight_bytes <= once < 1.1 * weight_bytes
    assert max(prefill, each_token) < 0.1 * weight_bytes


def test_the_collectives_of_an_xla_interconnect_run_on_one():
    backend = open_backend("xla", use_cpu=True)
    collectives, values = XlaCollectives(backend, [[0]]), [torch.arange(6.0).view(2, 3)]
    assert backend.download(collectives.all_reduce(backend.upload(values)))[0].tolist() == values[0].tolist()
    assert backend.download(collectives.all_gather(backend.upload(values)))[0].tolist() == [values[0].tolist()]


def test_saving_on_one_rank_alone_is_an_error_and_not_a_hang(tmp_path):
    assert (
        "Rank 0 is in save_model, but rank 1 in wait_for_everyone" in on_ranks(2, each.only_rank_0_saves, tmp_path)[0]
    )


def test_a_tensor_parallel_group_must_sample_alike():
    assert all("sampled different tokens" in error for error in on_ranks(2, each.each_rank_samples_its_own))


def test_a_stop_that_one_rank_decides_on_stops_all():
    assert on_ranks(2, each.only_one_rank_says_stop) == [1, 1]


def test_a_reward_that_raises_on_one_rank_raises_on_all_and_loses_nothing(tmp_path):
    (heard, steps), (raised, _) = on_ranks(2, each.reward_fails_once, tmp_path)
    assert re.match(r"(?s)RankError: Rank 1 failed.*the judge is down", heard)
    assert raised.startswith("RewardError")
    assert steps == 2
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.shape == (61, 32)


@pytest.mark.parametrize(
    ("how", "seconds", "message"),
    [
        ("raises and lingers", 2, r"(?s)Rank 0 is stopping. Rank 1 failed.*out of memory on purpose"),
        ("falls silent", 2, "Rank 0 is stopping. Rank 1 has died"),
        ("is never heard", 2, "Rank 0 is stopping. Rank 1 has died"),
        ("is killed", None, None),
    ],
)
def test_the_others_stop_with_the_error_of_a_rank_that(how, seconds, message, capsys, monkeypatch):
    """With no launcher to stop them, as on several hosts."""
    monkeypatch.setattr("conformance.launch.processes.TIME_TO_FOLLOW", 0 if message else 50)
    heard = []
    monkeypatch.setattr(
        "conformance.launch.processes.min", lambda *found, **_: heard.extend(found[0]) or heard[0], raising=False
    )
    with pytest.raises(Crash):
        on_ranks(2, each.rank_1_fails, how, seconds)
    assert re.search(message or "RankError: Rank 1 has died", capsys.readouterr().out + str(heard))


@pytest.mark.parametrize(
    ("options", "model", "other_rows", "message"),
    [
        (
            {"tensor_parallel_size": 2},
            TIED.but(num_key_value_heads=1),
            False,
            r"num_key_value_heads=1. Set it to one of \[1\]",
        ),
        ({"tensor_parallel_size": 2}, Model("gpt2"), False, "transformers has none for gpt2"),
        ({}, TIED, True, "The ranks have different prompts"),
    ],
)
def test_every_rank_refuses(options, model, other_rows, message):
    assert all(re.search(message, found) for found in on_ranks(2, each.refusal, options, model, other_rows))


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, {}, "DeepSpeed is not supported"),
        ({}, {"deepspeed": "zero3.json"}, "deepspeed='zero3.json' is not supported"),
        ({"WORLD_SIZE": "3"}, {"tensor_parallel_size": 2}, "does not divide the 3 device"),
        ({"WORLD_SIZE": "2"}, {"spmd_devices": 2}, "from one process"),
        ({"WORLD_SIZE": "2"}, {"zero1": True, "fsdp": True}, "zero1 is for plain replicas"),
        ({}, {"fsdp": "full_shard offload"}, "fsdp='full_shard offload' is not supported"),
    ],
)
def test_the_config_refuses(environment, options, message, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        NeuronGRPOConfig(**options)


def test_batch_sizes_count_data_parallel_ranks_and_not_processes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    config = NeuronGRPOConfig(per_device_train_batch_size=2, tensor_parallel_size=2, fsdp="full_shard auto_wrap")
    assert (config.generation_batch_size, config.fsdp, torch.distributed.is_initialized()) == (8, True, False)


def test_spmd_needs_xla():
    with pytest.raises(ValueError, match="spmd_devices needs backend='xla'"):
        open_backend("compile", True, Topology(spmd_devices=2))
