"""ms-swift 4.6.0, through the pipeline of `swift rlhf`."""

import json
from typing import Any

from safetensors.torch import load_file
from swift.arguments import RLHFArguments
from swift.pipelines.train.rlhf import SwiftRLHF
from swift.template import TemplateMeta, register_template

from .tiny import EOS, PAD, Model, error_of, folder_of, new_folder

LLAMA, NEVER_PADS = Model(), Model(generation=(("do_sample", True), ("suppress_tokens", (PAD,))))
register_template(TemplateMeta("bare", [], ["{{QUERY}}"], None))


def run(model: Model = LLAMA, /, **options: Any) -> tuple[list[dict[str, Any]], list[list[int]]]:
    """Each step's log, and every completion that was rewarded."""

    def reward(completions: list[str], response_token_ids: list[list[int]], **_: Any) -> list[float]:
        rewarded.extend(response_token_ids)
        return [float(index % 2) for index in range(len(completions))]

    rewarded: list[list[int]] = []
    (data := new_folder() / "rows.jsonl").write_text(8 * f"{json.dumps({'query': 'w7 w8'})}\n")
    arguments: dict[str, Any] = {
        "rlhf_type": "grpo",
        "model": folder_of(model),
        "model_type": "llama",
        "template": "bare",
    }
    arguments |= {"dataset": [str(data)], "reward_funcs": [reward], "tuner_type": "full", "torch_dtype": "float32"}
    arguments |= {"use_cpu": True, "bf16": False, "fp16": False, "check_model": False, "dataloader_num_workers": 0}
    arguments |= {"report_to": [], "logging_steps": 1, "output_dir": str(new_folder()), "add_version": False}
    arguments |= {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    arguments |= {"max_completion_length": 1, "max_steps": 1, "beta": 0.0, "optim": "sgd", "learning_rate": 0.25}
    result = SwiftRLHF(RLHFArguments(**arguments | options)).main()
    return [entry for entry in result["log_history"] if "loss" in entry], rewarded


def norm_over_grpos(loss_type: str, **options: Any) -> float:
    """On completions of one token, every one of these losses should have the gradient of `grpo`."""
    own, right = (run(loss_type=name, **options)[0][0]["grad_norm"] for name in (loss_type, "grpo"))
    return own / right


def fault_dapo_scale() -> None:
    assert abs(norm_over_grpos("dapo", steps_per_generation=2) - 0.5) < 1e-3


def fault_off_policy_mask() -> None:
    assert "teacher" in error_of(lambda: run(off_policy_sequence_mask_delta=0.5))


def fault_dropout() -> None:
    assert run(Model().but(attention_dropout=0.3), beta=0.1, max_completion_length=8)[0][0]["kl"] > 1e-3  # Not 0


def fault_last_token() -> None:
    logs, completions = run(NEVER_PADS, num_generations=256, per_device_train_batch_size=256, temperature=5.0, top_k=61)
    assert [EOS] in completions and logs[0]["completions/clipped_ratio"] == 1


def fault_pad_tokens() -> None:
    _, completions = run(num_generations=64, per_device_train_batch_size=64, max_completion_length=16, temperature=5.0)
    assert any(len(each) < 16 and EOS not in each for each in completions)
    assert not any(PAD in each for each in completions)


def fault_resumed_rollout() -> None:
    options = {"num_iterations": 2, "max_steps": 2, "save_steps": 1, "output_dir": str(new_folder())}
    assert len(run(**options)[1]) == 4  # One rollout serves both steps.
    assert run(**options, resume_from_checkpoint=f"{options['output_dir']}/checkpoint-1")[1]  # And now a second


def fault_resumed_reference() -> None:
    options = {"max_steps": 2, "save_steps": 1, "output_dir": str(new_folder()), "beta": 0.1, "sync_ref_model": True}
    options |= {"ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1.0}
    assert run(**options)[0][-1]["kl"] < 1e-6
    assert run(**options, resume_from_checkpoint=f"{options['output_dir']}/checkpoint-1")[0][-1]["kl"] > 1e-3


def fault_generation_config() -> None:
    model = Model(generation=(("do_sample", True), ("no_repeat_ngram_size", 1)))
    _, completions = run(model, max_completion_length=30, num_generations=8, per_device_train_batch_size=8)
    assert all(len(set(each)) == len(each) for each in completions)


def first_tokens(**options: Any) -> int:
    """How many different ones are drawn, of a vocabulary of 61."""
    sizes = {"num_generations": 1024, "per_device_train_batch_size": 1024}
    return len(set(map(tuple, run(NEVER_PADS, **sizes, temperature=9.0, **options)[1])))


def fault_top_k() -> None:
    assert first_tokens(top_k=-1) == 50 < first_tokens(top_k=61)


def fault_min_p() -> None:
    assert first_tokens(min_p=1.0) > 1  # It should leave only the likeliest.


def fault_synced_reference() -> None:
    options = {"max_steps": 2, "beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}
    logs, _ = run(**options, ref_model_mixup_alpha=1.0, tuner_type="lora", lora_dropout=0.0)
    assert logs[-1]["kl"] > 1e-3  # Not 0


def fault_moe_resume() -> None:
    experts = Model("qwen3_moe", generation=NEVER_PADS.generation)
    experts = experts.but(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    options = {"model_type": "qwen3_moe", "max_steps": 2, "save_steps": 1, "output_dir": str(new_folder())}
    run(experts, **options | {"max_steps": 1})
    saved = load_file(f"{options['output_dir']}/checkpoint-1/model.safetensors")
    # Greedy completions with opposite advantages have no gradient, so the second step should change nothing.
    run(experts, **options, weight_decay=0.0, top_k=1, resume_from_checkpoint=f"{options['output_dir']}/checkpoint-1")
    resumed = load_file(f"{options['output_dir']}/checkpoint-2/model.safetensors")
    first, name = load_file(f"{folder_of(experts)}/model.safetensors"), "model.layers.0.mlp.experts.0.down_proj.weight"
    assert resumed[name].allclose(first[name], atol=1e-6) and not resumed[name].allclose(saved[name], atol=1e-4)
