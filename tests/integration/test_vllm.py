"""Sampling from a server, beyond what the sync/ scenarios show. The server here is the suite's stand-in."""

import json
import threading
import warnings
import weakref
from dataclasses import replace

import pytest
import torch
from helpers import neuron_trainer, reference_trainer, weights_of
from peft import LoraConfig, get_peft_model
from served import server

import grpo_runtime.vllm.client
from conformance.fixtures.models import build_model
from conformance.fixtures.vllm.remote import Reply
from grpo_runtime.vllm.options import url_from_host, warn_of_extremes
from grpo_runtime.vllm.weight_files import write_weights
from neuron_impl import EngineError
from scenarios.runs import SERVED

both = pytest.mark.parametrize("make", [neuron_trainer, reference_trainer])
LORA = replace(SERVED, lora=True)
BY_HOST = {"use_vllm": True, "vllm_mode": "server"}


def adapted(dtype=torch.float32, **lora):
    torch.manual_seed(0)
    model = get_peft_model(build_model(SERVED).to(dtype), LoraConfig(**{"r": 4, "target_modules": "all-linear"} | lora))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def exporter(make, model, folder):
    trainer = make(
        {"output_dir": str(folder), "use_vllm": True, "vllm_server_base_url": "http://127.0.0.1:9"}, model=model
    )
    return trainer.server.policy  # Building a trainer calls no server.


@both
def test_a_thousand_merges_in_bf16_leave_every_weight_as_it_was(make, tmp_path):
    policy = exporter(make, adapted(torch.bfloat16, target_modules=["q_proj"], layers_to_transform=[0]), tmp_path)
    before, first = weights_of(policy.model).clone(), dict(policy.merged())
    for _ in range(1000):
        last = dict(policy.merged())
    assert torch.equal(weights_of(policy.model), before)
    assert all(torch.equal(last[name], first[name]) for name in first)


def test_merging_in_place_would_not():
    model = adapted(torch.bfloat16)
    before = weights_of(model).clone()
    model.merge_adapter()
    model.unmerge_adapter()
    assert not torch.equal(weights_of(model), before)


@both
@pytest.mark.parametrize(
    "lora",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["norm"]},
    ],
    ids=["dora", "patterns", "embeddings", "modules_to_save"],
)
@pytest.mark.filterwarnings("ignore")
def test_merged_weights_compute_the_policy(make, lora, tmp_path):
    policy, bare, ids = exporter(make, adapted(**lora), tmp_path), build_model(SERVED), torch.arange(5, 15)[None]
    logits = policy.model(input_ids=ids).logits
    assert (bare(ids).logits - logits).abs().max() > 0.1
    bare.load_state_dict(dict(policy.merged()))
    torch.testing.assert_close(bare(ids).logits, logits, atol=2e-5, rtol=0)


@both
@pytest.mark.parametrize(
    "lora", [{"use_rslora": True}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}]
)
def test_an_adapter_with_its_own_scales_is_sent_as_an_adapter(make, lora, tmp_path):
    with server() as options:
        trainer = make(options | {"output_dir": str(tmp_path), "vllm_sync": "adapter"}, model=adapted(**lora))
        trainer.train()
    assert trainer.server.engine.gap < 1e-5


@both
def test_one_merged_layer_is_held_at_a_time(make, tmp_path):
    policy, alive, most = exporter(make, adapted(), tmp_path), [], 0
    own = {weight.data_ptr() for weight in policy.model.parameters()}

    def watched():
        nonlocal most
        for name, tensor in policy.merged():
            if tensor.data_ptr() not in own:
                alive.append(weakref.ref(tensor.untyped_storage()))
            most = max(most, sum(storage.nbytes() for each in alive if (storage := each()) is not None))
            yield name, tensor

    write_weights(tmp_path / "sent", watched(), policy.causal_lm, None)
    assert len(alive) > 10
    assert 0 < most <= 2 * max(weight.nbytes for weight in policy.model.parameters())


@both
def test_the_groups_of_a_rollout_are_asked_for_at_once(make, tmp_path):
    meeting = threading.Barrier(2, timeout=20)

    def between(path, body):
        if path == "/v1/completions" and body["n"] > 1:
            meeting.wait()

    with server(between) as options:
        make(options | {"output_dir": str(tmp_path)}, model=build_model(LORA)).train()
    assert not meeting.broken


@both
def test_the_key_is_sent_and_is_in_no_file_log_or_error(make, tmp_path, monkeypatch, capfd):
    key, sent, request = "key-7f3a9c", set(), grpo_runtime.vllm.client.Client.request
    monkeypatch.setenv("VLLM_API_KEY", key)

    def noting(*args, **kwargs):
        reply = request(*args, **kwargs)
        if not reply.url.endswith("/health"):
            sent.add(reply.request.headers.get("Authorization"))
        return reply

    def between(path, body):
        return Reply(400, {"error": {"message": f"No: {key}"}}) if trainer.state.global_step and body else None

    monkeypatch.setattr(grpo_runtime.vllm.client.Client, "request", noting)
    with server(between) as options:
        trainer = make(options | {"output_dir": str(tmp_path)}, model=build_model(LORA))
        with pytest.raises(EngineError, match="checkpoint-1") as error:
            trainer.train()
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert sent == {f"Bearer {key}"}
    assert key not in f"{error.value}{capfd.readouterr()}{trainer.args}{stored}"


@both
@pytest.mark.parametrize("model", [SERVED, LORA], ids=["merged", "adapter"])
def test_a_folder_that_the_server_lacks_is_named_before_step_one(make, model, tmp_path):
    def between(path, body):
        if path in ("/v1/load_lora_adapter", "/collective_rpc"):
            body.update(json.loads(json.dumps(body).replace(str(tmp_path), str(tmp_path / "other-host"))))

    with server(between) as options:
        trainer = make(options | {"output_dir": str(tmp_path)}, model=build_model(model))
        with pytest.raises(EngineError, match="vllm_sync_dir"):
            trainer.train()
    assert trainer.state.global_step == 0
    assert not list(tmp_path.rglob("*.safetensors"))


@both
def test_a_run_that_the_server_stopped_resumes_as_if_unbroken(make, tmp_path):
    def run(folder, between=lambda path, body: None, resume=None):
        with server(between) as options:
            trainers.append(
                make(options | {"output_dir": str(tmp_path / folder), "max_steps": 3}, model=build_model(LORA))
            )
            trainers[-1].train(resume_from_checkpoint=resume)

    trainers = []
    run("unbroken")
    with pytest.raises(EngineError, match="checkpoint-2"):
        run("broken", lambda path, body: Reply(400, "No") if trainers[-1].state.global_step == 2 else None)
    run("broken", resume=True)
    assert torch.equal(weights_of(trainers[-1].model), weights_of(trainers[0].model))


@both
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"vllm_server_base_url": "http://127.0.0.1:9"}, "use_vllm=True"),
        ({"use_vllm": True, "vllm_server_base_url": "127.0.0.1:9"}, "such as"),
        ({"use_vllm": True, "vllm_server_base_url": "http://me:secret@127.0.0.1:9"}, "VLLM_API_KEY"),
        (BY_HOST | {"vllm_server_host": "http://127.0.0.1"}, "vllm_server_host"),
        (BY_HOST | {"vllm_server_host": "me:secret@127.0.0.1"}, "vllm_server_host"),
        (BY_HOST | {"vllm_server_port": 70000}, "vllm_server_port"),
        (BY_HOST | {"vllm_importance_sampling_clip_max": 0.5}, "put 1 between them"),
        (BY_HOST | {"vllm_importance_sampling_clip_min": 1.5}, "put 1 between them"),
    ],
)
def test_options_that_cannot_work_are_refused(make, options, names):
    with pytest.raises(ValueError, match=names) as error:
        make(options)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "well", "extreme"),
    [
        ("frac_modified_importance_sampling_ratio", 0.1, 0.9),
        ("effective_sample_size", 0.9, 0.1),
        ("importance_sampling_ratio/mean", 0.9, 0.1),
    ],
)
def test_extremes_are_warned_of(name, well, extreme):
    with warnings.catch_warnings(action="error"):
        warn_of_extremes({f"sampling/{name}": well})
    with pytest.warns(UserWarning, match="far apart"):
        warn_of_extremes({f"sampling/{name}": extreme})


@pytest.mark.parametrize(("host", "written"), [("::1", "[::1]"), ("[::1]", "[::1]"), ("localhost", "localhost")])
def test_a_host_becomes_a_url(host, written):
    assert url_from_host(host, 9) == f"http://{written}:9"
