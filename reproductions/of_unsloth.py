"""Unsloth 2026.10.9 with TRL 1.15.0, whose `GRPOTrainer` it has rewritten."""

import os
from typing import Any

import peft
import safetensors.torch
import torch
import transformers
import trl
from datasets import Dataset

from conformance.subjects.peers.unsloth.shims import as_its_model, precision

from .tiny import END_OF_TURN, FAMILIES, PAD, Model, build_tokenizer, error_of, folder_of, new_folder

LLAMA = Model()
os.environ.update(precision(bf16=False))


def loaded(model: Model = LLAMA) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder_of(model))


def trainer(
    model: Any = LLAMA,
    rewards: Any = (0.0, 1.0),
    prompt: Any = "w7 w8",
    cls: Any = trl.GRPOTrainer,
    **options: Any,
) -> Any:
    """It keeps every completion that was rewarded in `rewarded`."""

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        built.rewarded += completion_ids
        return (list(rewards) * 64)[: len(completion_ids)]

    settings = {"max_steps": 1, "learning_rate": 0.25, "output_dir": str(new_folder()), "optim": "sgd", "beta": 0.0}
    settings |= {"num_generations": 2, "per_device_train_batch_size": len(rewards), "gradient_accumulation_steps": 1}
    config = trl.GRPOConfig(use_cpu=True, warmup_steps=0, **settings | {"max_completion_length": 4} | options)
    model, data = loaded(model) if isinstance(model, Model) else model, Dataset.from_dict({"prompt": [prompt] * 32})
    extras = {"processing_class": build_tokenizer(), "train_dataset": data, "eval_dataset": data.select(range(3))}
    built = cls(model=as_its_model(model), reward_funcs=reward, args=config, **extras)
    built.rewarded = []
    return built


def log_of(run: Any, **arguments: Any) -> list[dict[str, Any]]:
    run.train(**arguments)
    return [entry for entry in run.state.log_history if "loss" in entry]


def sampled(model: Model = LLAMA, **options: Any) -> list[list[int]]:
    log_of(run := trainer(model, (0.0, 1.0) * 8, max_completion_length=30, **options))
    return run.rewarded


def fault_packing() -> None:
    """How a rollout is cut into micro-batches should change nothing."""

    def norm(size: int) -> float:
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2 // size}
        return log_of(trainer(FAMILIES["lfm2"], prompt=" ".join(f"w{each}" for each in range(7, 20)), **sizes))[0][
            "grad_norm"
        ]

    assert abs(norm(2) / norm(1) - 1) > 1e-3


def fault_pad_tokens() -> None:
    """At step 1 the KL has no gradient, so beta should change nothing."""

    def norm(beta: float) -> float:
        log = log_of(run := trainer(LLAMA, (0.0, 1.0) * 8, beta=beta, max_completion_length=30))
        assert any(PAD in tokens for tokens in run.rewarded)
        return log[0]["grad_norm"]

    assert abs(norm(1e-9) / norm(0.0) - 1) > 1e-3


def fault_end_of_turn() -> None:
    assert any(END_OF_TURN in tokens[:-1] for tokens in sampled(prompt=[{"role": "user", "content": "w7"}]))


def fault_activated_lora() -> None:
    model = peft.get_peft_model(loaded(), peft.LoraConfig(alora_invocation_tokens=[8], task_type="CAUSAL_LM"))
    assert "Multiple invocations" in error_of(lambda: log_of(trainer(model)))


# The rest are in the code that it copies from TRL.


def fault_dropout() -> None:
    model = Model().but(attention_dropout=0.3)
    assert log_of(trainer(model, beta=0.1, disable_dropout=True))[0]["kl"] > 1e-3  # Not 0


def fault_flat_groups() -> None:
    assert log_of(trainer(rewards=(1.0, 1.0, 0.0, 1.0), scale_rewards="batch"))[0]["frac_reward_zero_std"] == 0


def fault_resumed_rollout() -> None:
    options = {"num_iterations": 2, "max_steps": 2, "save_steps": 1, "output_dir": str(new_folder())}
    assert "reward" not in log_of(trainer(**options))[1]
    assert "reward" in log_of(trainer(**options), resume_from_checkpoint=f"{options['output_dir']}/checkpoint-1")[1]


def fault_resumed_reference() -> None:
    options = {"max_steps": 2, "save_steps": 1, "output_dir": str(new_folder()), "beta": 0.1, "sync_ref_model": True}
    options |= {"ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1.0}
    assert log_of(trainer(**options))[1]["kl"] < 1e-6
    assert log_of(trainer(**options), resume_from_checkpoint=f"{options['output_dir']}/checkpoint-1")[1]["kl"] > 1e-3


def fault_generation_config() -> None:
    assert len(set(map(tuple, sampled(Model(generation=(("do_sample", True), ("min_p", 1.0))))))) == 1
    model = Model(generation=(("do_sample", True), ("no_repeat_ngram_size", 1)))
    assert all(len(set(tokens)) == len(tokens) for tokens in sampled(model))


def fault_merged_reference() -> None:
    merged = peft.get_peft_model(loaded(), peft.LoraConfig(init_lora_weights=False)).merge_and_unload()
    assert log_of(trainer(merged.requires_grad_(), beta=0.1))[0]["kl"] > 1e-3  # Not 0


def fault_eval_reward() -> None:
    (run := trainer(rewards=(0.0, 0.0, 3.0, 3.0), per_device_eval_batch_size=4)).evaluate()
    assert run.state.log_history[-1]["eval_reward"] == 0.75  # The six rewards have a mean of 1.


def fault_compiled_names() -> None:
    model = loaded()
    model.model.layers[0] = torch._dynamo.OptimizedModule(model.model.layers[0], torch._dynamo.run())
    (run := trainer(model)).save_model()
    assert any("_orig_mod" in name for name in safetensors.torch.load_file(f"{run.args.output_dir}/model.safetensors"))


def fault_moe_resume() -> None:
    experts = Model("qwen3_moe").but(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    options = {"save_steps": 1, "output_dir": str(new_folder())}
    log_of(saved := trainer(experts, **options))
    log_of(resumed := trainer(experts, learning_rate=0.0, **options), resume_from_checkpoint=True)
    fresh, trained, found = (
        each.model.model.layers[0].mlp.experts.down_proj for each in (trainer(experts), saved, resumed)
    )
    assert torch.equal(found, fresh) and not torch.equal(found, trained)
