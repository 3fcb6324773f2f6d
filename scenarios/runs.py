"""The runs and the models that scenarios start from."""

from .kinds import Model, Run

# SGD with no clipping, since Adam and clipping both hide a gradient of the wrong size. The step is far above the
# spacing of the weights. Every option that bears on the result is set, so no subject's defaults do.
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

LORA = Model(lora=True)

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
