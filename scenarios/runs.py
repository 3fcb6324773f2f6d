"""The runs and the models that scenarios start from."""

from .kinds import Model, Run

# SGD with no clipping, since Adam and clipping both hide a gradient of the wrong size. The step is far above the
# spacing of the weights. The options whose defaults have changed between releases of TRL are all set.
BASE = Run(
    {
        "seed": 0,
        "bf16": False,
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "num_iterations": 1,
        "max_steps": 1,
        "shuffle_dataset": False,
        "max_completion_length": 8,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "loss_type": "dapo",
        "epsilon": 0.2,
        "beta": 0.0,
        "use_bias_correction_kl": True,
        "scale_rewards": "group",
        "mask_truncated_completions": False,
        "optim": "sgd",
        "learning_rate": 0.25,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.0,
        "max_grad_norm": 0.0,
    }
)

GRPO_ONLY = ("loss_type", "use_bias_correction_kl", "scale_rewards")
RLOO = Run(
    {name: value for name, value in BASE.options.items() if name not in GRPO_ONLY} | {"learning_rate": 0.05},
    algorithm="rloo",
)

KL = BASE.but(beta=0.5, max_steps=3)
TWICE = BASE.but(num_iterations=2, max_steps=2)
REUSED = TWICE.but(max_steps=4)
# A whole completion's ratio is a product. A high temperature keeps it near 1, after a step that is still long.
GENTLE = TWICE.but(temperature=4.0, learning_rate=0.5)
RLOO_REUSED = RLOO.but(num_iterations=2, max_steps=2, temperature=4.0, learning_rate=0.15, epsilon=0.4)
RLOO_KL = RLOO.but(beta=0.2, max_steps=3)
SHUFFLED = BASE.but(shuffle_dataset=True, max_steps=5)  # An epoch has four steps.
SYNCED = KL.but(max_steps=4, sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=0.7)
# The entropy crosses this target in both directions.
ADAPTIVE = BASE.but(
    use_adaptive_entropy=True,
    entropy_target=3.52,
    entropy_coef=0.3,
    entropy_coef_delta=0.25,
    entropy_coef_min=0.2,
    entropy_coef_max=0.6,
    max_steps=5,
)
# A large epsilon keeps Adam from turning the rounding noise of a gradient near zero into a whole step.
ADAM = BASE.but(
    optim="adamw_torch", learning_rate=0.05, adam_epsilon=0.03, adam_beta1=0.8, adam_beta2=0.95, max_steps=3
)

LORA = Model(lora=True)
# Every model that is served has this shape, so that one server does for all. vLLM has no smaller heads on a CPU.
SERVED = Model().but(head_dim=32)

# Each has something that packing or a chunked head could go round, and the same model without it as a control.
WINDOW = 4
FAMILIES = {
    "qwen2": Model("qwen2").but(
        use_sliding_window=True, sliding_window=WINDOW, layer_types=("full_attention", "sliding_attention")
    ),
    "qwen3": Model("qwen3").but(tie_word_embeddings=True),
    "mistral": Model("mistral").but(sliding_window=WINDOW),
    "gemma2": Model("gemma2").but(
        sliding_window=WINDOW, final_logit_softcapping=3.0, attn_logit_softcapping=2.0, query_pre_attn_scalar=8
    ),
    "granite": Model("granite").but(logits_scaling=2.0, attention_multiplier=0.3),
    "gpt2": Model("gpt2").but(scale_attn_by_inverse_layer_idx=True),
    "lfm2": Model("lfm2").but(layer_types=("conv", "full_attention")),
}
