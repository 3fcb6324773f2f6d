"""The space: every input and option that can change an update, a sample or a logged value.

Users keep the names of axes and values in their files, so add to them, and change none.
"""

from typing import Any

from ..recordings import NEVER_STOPS
from ..runs import FAMILIES
from ..text import PADDED_SIZE
from ..vocabulary import ASSISTANT, BOS, END_OF_TURN, EOS, PAD
from .axis import Axis, Condition, Value, axis, value

CLIPPED = ("dapo", "grpo", "bnpo", "dr_grpo", "luspo")
GRPO: Condition = {"loss": (*CLIPPED, "cispo", "sapo", "vespo")}
CHAT: Condition = {"prompts": ("user", "system", "history", "tools")}
RECORDED: Condition = {"sampler": ("recorded",)}
REUSED: Condition = {"passes": ("2",)}
WITH_KL: Condition = {"kl": ("0.2", "uncorrected")}
TWO_REWARDS: Condition = {"second_reward": ("weighted", "partial", "model")}
LORAS = ("lora", "rslora", "dora", "embeddings", "new", "pissa")
DENSE = ("llama", "qwen2", "qwen3", "gemma2", "granite", "gpt2", "lfm2", "qwen3.5")

LINEAR_ATTENTION = {"layer_types": ("linear_attention", "full_attention"), "linear_conv_kernel_dim": 3}
LINEAR_ATTENTION |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
LINEAR_ATTENTION |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0}
ADAM: dict[str, Any] = {"adam_epsilon": 0.03, "step": 0.25}  # The epsilon keeps rounding from making a whole step.
EVALUATED: dict[str, Any] = {"eval_strategy": "steps", "eval_steps": 1}
RANGE: dict[str, Any] = {"vllm_importance_sampling_clip_min": 0.75, "vllm_importance_sampling_clip_max": 1.3}


def family(name: str, text: str, **config: Any) -> Value:
    return value(text, family=name, config=dict(FAMILIES[name].options if name in FAMILIES else ()) | config)


def checkpoint(text: str, samplers: tuple[str, ...], **generation: Any) -> Value:
    """`samplers` are those under which a few tokens show that it was applied."""
    settings = (("do_sample", True), *generation.items())
    return value(f"{text} in the checkpoint's generation config", {"sampler": samplers}, generation=settings)


def correction(mode: str) -> Value:
    only_with: Condition = {} if mode.startswith("token") else {"loss": (*CLIPPED, "cispo", "sapo")}
    return value(f"the correction {mode}", only_with, sampler_gap=0.4, vllm_importance_sampling_mode=mode, **RANGE)


# fmt: off
# An axis may be limited only by those above it.
AXES: dict[str, Axis] = {
    "loss": axis("objective", "other loss types", "dapo", {
        **{name: value(f"loss_type={name!r}", loss_type=name) for name in ("grpo", "bnpo", "dr_grpo", "sapo")},
        "luspo": value("loss_type='luspo'", loss_type="luspo", sums_tokens=True),
        "cispo": value("loss_type='cispo'", loss_type="cispo", epsilon_high=5.0),
        "vespo": value("loss_type='vespo'", loss_type="vespo", step=0.3),
        "rloo": value("RLOO", algorithm="rloo", sums_tokens=True, step=0.5),
    }),
    "sampler": axis("sampling", "sampling filters", "recorded", {
        "plain": value("the trainer's own sampler", live=True),
        "top-k": value("top_k", live=True, top_k=3),
        "top-p": value("top_p", live=True, top_p=0.3),
        "min-p": value("min_p", live=True, min_p=0.3),
    }),
    "checkpoint": axis("sampling", "settings from the checkpoint", "plain", {
        "filters": checkpoint("a temperature, top_k and top_p", ("plain", "top-p"), temperature=0.2, top_k=2,
                              top_p=0.1),
        "penalty": checkpoint("repetition_penalty", ("top-k", "min-p"), repetition_penalty=5.0),
        "min-p": checkpoint("min_p", ("plain", "top-p"), min_p=0.9),
        "no-repeat": checkpoint("no_repeat_ngram_size", ("top-k", "min-p"), no_repeat_ngram_size=1),
    }),
    "temperature": axis("logprobs", "temperature in scoring", "1", {
        "0.7": value("a temperature of 0.7", temperature=0.7, step=0.6),
        "2": value("a temperature of 2", temperature=2.0, step=2),
    }),
    "prompts": axis("text", "chats and their templates", "plain", {
        "user": value("a chat of one message", form="user", is_text=True),
        "system": value("system messages", form="system", is_text=True),
        "history": value("an earlier reply in the chat", form="history", is_text=True),
        "tools": value("a tool's call and result in the chat", form="tools", is_text=True),
        # Trainers differ on whether such a reply ends with its turn, unless the checkpoint says so.
        "templated": value("text that is already templated", form="templated", is_text=True,
                           stop_ids=(EOS, END_OF_TURN)),
    }),

    "family": axis("models", "model families", "llama", {
        "qwen2": family("qwen2", "Qwen2, which has biases and a sliding window"),
        "qwen3": family("qwen3", "Qwen3, whose embeddings are tied"),
        "gemma2": family("gemma2", "Gemma 2, which caps its logits", attn_logit_softcapping=None),
        "granite": family("granite", "Granite, which scales its logits"),
        "gpt2": family("gpt2", "GPT-2, whose positions are absolute"),
        "lfm2": family("lfm2", "LFM2, which has convolutions"),
        "qwen3.5": family("qwen3_5_text", "Qwen3.5, which has linear attention", **LINEAR_ATTENTION),
        "moe": family("qwen3_moe", "a mixture of experts", **EXPERTS),
    }),
    "attention": axis("models", "default attention", "eager", {
        "default": value("the attention that transformers chooses", default_attention=True),
    }),
    "adapter": axis("models", "PEFT's kinds and targets", "none", {
        "lora": value("a trained LoRA adapter on every layer", {"family": DENSE}, adapter="lora"),
        "rslora": value("rsLoRA, with ranks and alphas by layer", adapter="rslora"),
        "dora": value("DoRA", adapter="dora"),
        "embeddings": value(
            "LoRA on the embeddings, and a head in modules_to_save",
            {"family": ("llama", "qwen2", "granite", "qwen3.5", "moe")}, adapter="embeddings",
        ),
        "ia3": value("IA3", adapter="ia3", step=4),
        "merged": value("an adapter that was merged in memory", adapter="merged"),
        "new": value("a new LoRA adapter from peft_config", adapter="new", step=4),
        "pissa": value("a PiSSA adapter from peft_config", adapter="pissa"),
        "activated": value("activated LoRA", {**RECORDED, **CHAT, "family": DENSE[:6]}, adapter="activated"),
    }),
    "loading": axis("models", "models given by name", "loaded", {
        "by-name": value("a model that is given by name", {"adapter": ("none", "new", "pissa")}, by_name=True),
    }),
    "frozen": axis("models", "frozen layers", "none", {
        "some": value("a frozen layer and final norm", {"adapter": ("none", "merged"), "loading": ("loaded",)},
                      frozen=(".0.", "model.norm.")),
    }),
    "dropout": axis("logprobs", "dropout", "none", {
        "lora": value("lora_dropout", {"adapter": LORAS}, lora_dropout=0.3),
        "attention": value("attention_dropout", {"family": DENSE[:5]}, config={"attention_dropout": 0.3}),
    }),

    "thinking": axis("text", "reasoning in think tags", "none", {
        "text": value("think tags", thinking="text"),
        "special": value("think tags that are special tokens", thinking="special"),
        "opened": value("a template that opens the reasoning", CHAT, thinking="opens"),
    }),
    "template_options": axis("text", "chat_template_kwargs", "none", {
        "no-thinking": value("enable_thinking=False", chat_template_kwargs={"enable_thinking": False}),
        "effort": value("a template's own option", chat_template_kwargs={"reasoning_effort": "two"}),
    }, CHAT),
    "parsing": axis("text", "response template", "none", {
        "template": value("a response_template", {**GRPO, **CHAT, "thinking": ("text", "special", "opened")},
                          parses=True),
    }),
    "tokenizer": axis("text", "BOS and padding", "plain", {
        "adds-bos": value(
            "a tokenizer that adds BOS", {"prompts": ("plain", *CHAT["prompts"])}, adds_bos=True, writes_bos=False
        ),
        "pad-is-eos": value("a pad token that is EOS", pad_is_eos=True),
        "no-pad": value("a tokenizer with no pad token", has_pad=False),
        "pads-left": value("a tokenizer that pads on the left", padding_side="left"),
    }),
    "vocabulary": axis("text", "padded vocabulary", "same", {
        "padded": value("more logits than the tokenizer has tokens", vocabulary=PADDED_SIZE, is_text=True),
    }),
    "stops": axis("masks", "stop tokens", "eos", {
        "two": value("two stop tokens", stop_ids=(EOS, END_OF_TURN), stops=(EOS, END_OF_TURN, END_OF_TURN)),
        "end-of-turn": value("a stop token that only the template names", {**CHAT, **RECORDED}, stops=(END_OF_TURN,)),
    }),
    "replies": axis("masks", "special tokens in completions", "plain", {
        "padded": value("padding after the stop token", junk=False),
        "specials": value("a pad token inside completions", in_completions=PAD),
        "tool-tokens": value("a tool's tokens inside completions", {
            **GRPO, "stops": ("eos",), "parsing": ("none",), "adapter": ("none", *LORAS, "ia3", "merged"),
        }, tools="masked"),
    }, RECORDED),
    "prompt_length": axis("text", "long prompts", "short", {
        "long": value("a prompt of over 128 tokens", longest_prompt=85),
        "longest": value("a prompt of over 1,024 tokens", {"family": ("llama",)}, is_slow=True, longest_prompt=750,
                         num_generations=2, prompts=1),
    }),
    "completion_length": axis("masks", "completion lengths", "8", {
        "5": value("a limit of 5 tokens", max_completion_length=5),
        "37": value("completions of up to 37 tokens", max_completion_length=37,
                    completion_lengths=(37, 1, 17, NEVER_STOPS, 3, 33, 2, 16, NEVER_STOPS, 9, 36)),
        "530": value("completions of up to 530 tokens", {**RECORDED, "family": ("llama",)}, is_slow=True,
                     max_completion_length=530, completion_lengths=(530, 1, 300, NEVER_STOPS, 3, 129, 513),
                     num_generations=2),
    }),
    "prompt_limit": axis("truncation", "prompt truncation", "none", {
        "cut": value("max_prompt_length", max_prompt_length=11),
        "protected": value("protected tokens", max_prompt_length=11, protected_tokens=[BOS, ASSISTANT]),
    }, {"parsing": ("none",), "replies": ("plain", "padded", "specials")}),
    "truncated": axis("masks", "truncated completions", "kept", {
        "masked": value("mask_truncated_completions", RECORDED, mask_truncated_completions=True),
    }),
    "router_loss": axis("models", "balancing loss", "none", {
        "option": value("router_aux_loss_coef", router_aux_loss_coef=0.5),
        "checkpoint": value("the checkpoint's router_aux_loss_coef", config={"router_aux_loss_coef": 0.5}),
    }, {**GRPO, "family": ("moe",), "truncated": ("kept",)}),

    "group": axis("data", "group sizes", "4", {
        **{str(size): value(f"groups of {size}", num_generations=size) for size in (2, 3, 7)},
        "16": value("groups of 16", {"prompt_length": ("short",)}, num_generations=16),
    }, {"prompt_length": ("short", "long"), "completion_length": ("8", "5", "37")}),
    "batches": axis("data", "micro-batches and accumulation", "one", {
        "accumulated": value("two micro-batches in a step", micro_batches=2, gradient_accumulation_steps=2),
        "singles": value("a completion in each micro-batch", {"group": ("2", "3", "4")}, singles=True),
        "one-prompt": value("one prompt in a rollout", prompts=1),
        "two-steps": value("a rollout that lasts two steps", micro_batches=2),
        "two-rollouts": value("two rollouts in a step", gradient_accumulation_steps=2),
        "straddling": value("a step that straddles two rollouts", micro_batches=3, gradient_accumulation_steps=2),
    }),
    "rollout_size": axis("data", "micro-batches and accumulation", "by-steps", {
        "by-size": value("generation_batch_size", {"batches": ("two-steps", "straddling")}, by_size=True),
    }),
    "passes": axis("data", "several passes over a rollout", "1", {
        "2": value("num_iterations=2", num_iterations=2, step=0.4),  # So that ratios lie on both sides of the clip
    }),
    "epochs": axis("data", "epochs and long runs", "part", {
        "wrapping": value("max_steps beyond the first epoch", epochs=2),
        "counted": value("num_train_epochs", epochs=2, by_epochs=True),
        "fraction": value("1.5 epochs, and a row left over", epochs=1.5, by_epochs=True, spare_rows=1),
        "long": value("three epochs of 12 steps", {"group": ("2", "3", "4"), "prompt_length": ("short",)},
                      is_slow=True, epochs=3, by_epochs=True, epoch_steps=12),
    }),
    "order": axis("data", "shuffling and streaming", "file", {
        "shuffled": value("shuffle_dataset", shuffle_dataset=True),
        "streamed": value("a streamed dataset", {"epochs": ("part",)}, streamed=True),
    }),
    "evaluation": axis("evaluation", "evaluation between steps", "none", {
        "steps": value("an evaluation after each step", held_out=2, eval_prompts=1, **EVALUATED),
        "own-group": value("num_generations_eval", held_out=2, eval_prompts=2, num_generations_eval=2,
                           eval_on_start=True, **EVALUATED),
        "short-batch": value("an evaluation whose last batch is short", held_out=3, eval_prompts=2, eval_delay=2,
                             **EVALUATED),
    }, {"epochs": ("part", "wrapping", "counted", "fraction")}),
    "pass_threshold": axis("evaluation", "pass@k", "1", {
        "0.4": value("eval_pass_threshold", {"evaluation": ("steps", "own-group", "short-batch")},
                     eval_pass_threshold=0.4),
    }),
    "resume": axis("resume", "lost training state", "no", {
        "after-1": value("a resume after step 1", interrupted_after=1),
        "after-2": value("a resume after step 2", interrupted_after=2),
    }, {"evaluation": ("none", "steps", "short-batch")}),  # Trainers differ on whether a resume is a start.
    "seed": axis("data", "other data and seeds", "0", {
        str(seed): value(f"the seed {seed}", seed=seed) for seed in (1, 42, 3407)
    }),

    "reward": axis("rewards", "kinds of reward value", "spread", {
        "binary": value("rewards that are 0 or 1", reward="right_or_wrong"),
        "unscored": value("completions that are not scored", reward="sometimes"),
        "flat": value("groups of equal rewards", reward="flat_for_some"),
    }),
    "second_reward": axis("rewards", "several rewards", "none", {
        "weighted": value("two weighted rewards", second_reward="brevity", reward_weights=[0.5, -2.0]),
        "partial": value("a second reward that is often None", second_reward="seldom"),
        "model": value("a reward model", {"evaluation": ("none",)}, second_reward="model", is_text=True),
    }),
    "reward_names": axis("rewards", "several rewards", "distinct", {
        "same": value("two rewards with one name", {"second_reward": ("weighted", "partial")}, one_reward_name=True),
    }),
    "reward_kind": axis("rewards", "forms of a reward function", "function", {
        "async": value("an async reward", reward_kind="async"),
        "object": value("a reward that is an object", reward_kind="object"),
        "array": value("a reward that returns an array", reward_kind="array"),
        "booleans": value("a reward that returns True or False", {"reward": ("binary",)}, reward_kind="booleans"),
    }),
    "advantages": axis("rewards", "advantage scale", "group", {
        "batch": value("scale_rewards='batch'", GRPO, scale_rewards="batch"),
        "unscaled": value("scale_rewards='none'", GRPO, scale_rewards="none"),
        "each-reward": value("normalize_then_sum", {**GRPO, **TWO_REWARDS},
                             multi_objective_aggregation="normalize_then_sum"),
        "normalised": value("normalize_advantages", {"loss": ("rloo",)}, normalize_advantages=True),
        "clipped": value("reward_clip_range", {"loss": ("rloo",)}, reward_clip_range=(0.3, 1.7)),
    }),
    "dynamic_sampling": axis("rewards", "dynamic sampling", "off", {
        "on": value("dynamic_sampling_tries", {"reward": ("flat",), "second_reward": ("none",)},
                    dynamic_sampling_tries=1),
    }),

    "kl": axis("objective", "KL term", "0", {
        "0.2": value("a KL term", beta=0.2, step=0.5),
        "uncorrected": value("a KL term without its ratio", GRPO, beta=0.2, use_bias_correction_kl=False, step=0.5),
    }),
    "reference": axis("objective", "reference policy", "fixed", {
        "synced": value("sync_ref_model", WITH_KL, sync_ref_model=True, ref_model_sync_steps=2,
                        ref_model_mixup_alpha=0.7),
    }),
    "ratio": axis("objective", "sequence ratios", "token", {
        "sequence": value("importance_sampling_level='sequence'", {**REUSED, "loss": (*CLIPPED, "cispo", "sapo")},
                          importance_sampling_level="sequence"),
    }),
    "clip": axis("objective", "ratio clipping", "plain", {
        "narrow": value("a narrow epsilon", {"loss": (*CLIPPED, "rloo")}, epsilon=0.05),
        "high": value("epsilon_high", {"loss": (*CLIPPED, "rloo")}, epsilon_high=0.03),
        "delta": value("delta", {"loss": CLIPPED}, epsilon=0.02, delta=1.03),
        "cap": value("CISPO's cap", {"loss": ("cispo",)}, epsilon_high=1.02),
        "gate": value("SAPO's temperatures", {"loss": ("sapo",)}, sapo_temperature_pos=2.0, sapo_temperature_neg=4.0),
        "kernel": value("VESPO's parameters", {"loss": ("vespo",)}, vespo_k_pos=1.0, vespo_lambda_pos=2.0,
                        vespo_k_neg=1.5, vespo_lambda_neg=0.5),
    }, REUSED),
    "off_policy_mask": axis("objective", "off-policy mask", "none", {
        "on": value("off_policy_mask_threshold", {**GRPO, **REUSED}, off_policy_mask_threshold=0.01),
    }),
    "entropy": axis("objective", "entropy terms", "none", {
        "bonus": value("entropy_coef", entropy_coef=0.2),
        "adaptive": value("use_adaptive_entropy", use_adaptive_entropy=True, entropy_target=9.0, entropy_coef=0.1,
                          entropy_coef_delta=0.15, entropy_coef_min=0.05, entropy_coef_max=0.3),
    }, GRPO),
    "entropy_quantile": axis("objective", "entropy terms", "1", {
        "0.53": value("top_entropy_quantile", GRPO, top_entropy_quantile=0.53),
    }),
    "correction": axis("sync", "sampler correction", "none", {
        **{mode: correction(mode) for mode in ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")},
        "off": value("a sampler's log-probs, and no correction", sampler_gap=0.4,
                     vllm_importance_sampling_correction=False),
    }, {**GRPO, **RECORDED, "replies": ("plain", "padded", "specials"), "stops": ("eos",)}),

    "optimizer": axis("objective", "optimizer and schedule", "sgd", {
        "adamw": value("AdamW", optim="adamw_torch", **ADAM),
        "fused": value("fused AdamW, with other betas", optim="adamw_torch_fused", adam_beta1=0.7, adam_beta2=0.9,
                       **ADAM),
    }),
    "schedule": axis("objective", "optimizer and schedule", "constant", {
        "linear": value("a linear schedule", lr_scheduler_type="linear"),
        "warm-up": value("a warm-up and a cosine", lr_scheduler_type="cosine", warmup_steps=1),
        "floor": value("a schedule with options of its own", lr_scheduler_type="cosine_with_min_lr",
                       lr_scheduler_kwargs={"min_lr_rate": 0.3}),
    }),
    "warm_up": axis("objective", "optimizer and schedule", "steps", {
        "fraction": value("warmup_steps as a fraction of the run", {"schedule": ("warm-up",)}, warmup_steps=0.3),
    }),
    "weight_decay": axis("objective", "optimizer and schedule", "0", {"0.1": value("weight_decay", weight_decay=0.1)}),
    "max_grad_norm": axis("objective", "gradient clipping", "0", {
        "0.3": value("max_grad_norm", max_grad_norm=0.3, step=3),
    }),

    "precision": axis("objective", "bf16 updates", "fp32", {
        "bf16": value("bf16", {**RECORDED, "family": DENSE, "entropy_quantile": ("1",), "correction": ("none",),
                               "passes": ("1",), "batches": ("one", "accumulated", "one-prompt", "two-rollouts")},
                      is_slow=True, bf16=True),
    }),
    "devices": axis("sharding", "updates across devices", "1", {
        "replicas": value("two data-parallel ranks", is_slow=True, devices=2),
        "fsdp": value("FSDP", is_slow=True, devices=2, fsdp=True),
        "tensor-parallel": value("tensor parallelism", {"family": ("llama", "qwen2", "qwen3")}, is_slow=True, devices=2,
                                 tensor_parallel_size=2),
        "zero1": value("ZeRO-1", {"optimizer": ("adamw", "fused")}, is_slow=True, devices=2, zero1=True),
    }, {**RECORDED, "evaluation": ("none",), "batches": ("one",), "dynamic_sampling": ("off",)}),
    "memory": axis("invariance", "options that save memory", "plain", {
        "recomputed": value("gradient_checkpointing", tuning={"gradient_checkpointing": True}),
        "kept": value("gradient_checkpointing=False",
                      tuning={"gradient_checkpointing": False, "activation_checkpointing": False}),
        "offloaded": value("activation_offloading", activation_offloading=True),
        "small-chunks": value("small chunks and waves", tuning={
            "logit_chunk_tokens": 24, "sampling_chunk_tokens": 3, "max_cache_bytes": 400_000, "pad_to_multiple_of": 16,
            "skip_flat_groups": True,
        }),
        "buckets": value("the user's own buckets", {"prompt_length": ("short",), "completion_length": ("8", "5")},
                         tuning={"prompt_buckets": [24, 112], "row_buckets": [64, 128], "max_row_tokens": 128}),
    }),
}
# fmt: on
