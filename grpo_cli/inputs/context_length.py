"""Checking that each prompt and its completion fit the model's context."""

from grpo_runtime.options import Options

from ..errors import BadInput
from .columns import Rows


def check_context_length(rows: Rows, model: str, config: Options) -> None:
    """From the model's config and tokenizer alone, so before its weights are loaded."""
    from transformers import AutoConfig, AutoTokenizer

    remote = {"trust_remote_code": getattr(config, "trust_remote_code", False)}
    try:
        limit = AutoConfig.from_pretrained(model, **remote).get_text_config().max_position_embeddings
        tokenizer = AutoTokenizer.from_pretrained(model, **remote)
    except (OSError, ValueError, AttributeError):
        return  # It has no limit, or is an adapter, or loading it will say what is wrong.
    for location, row in rows.items():
        prompt, options = row["prompt"], config.chat_template_kwargs or {}
        if isinstance(prompt, str):
            ids = tokenizer(prompt, verbose=False)["input_ids"]
        elif not tokenizer.chat_template:
            raise BadInput(f"{location}: the prompt is a chat, but the tokenizer of {model} has no chat template.")
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False, **options)
        if 0 < limit < min(len(ids), config.max_prompt_length or len(ids)) + config.max_completion_length:
            raise BadInput(
                f"{location}: the prompt has {len(ids):,} tokens. With a completion of "
                f"{config.max_completion_length:,}, that is over the model's context of {limit:,}. "
                "Lower max_completion_length, or set max_prompt_length."
            )
