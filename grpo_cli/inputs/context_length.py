"""Checking that each prompt and its completion fit the model's context."""

from unicodedata import normalize

from jinja2 import TemplateError

from grpo_runtime.chat import ChatTemplate, has_bos
from grpo_runtime.options import Options

from ..errors import BadInput
from .columns import Rows

MAX_ADDED_TOKENS = 8  # Such as BOS, EOS and a leading space


def check_context_length(rows: Rows, model: str, config: Options) -> None:
    """From the model's config and tokenizer alone, so before its weights are loaded."""
    from transformers import AutoConfig, AutoTokenizer

    from grpo_runtime.pretrained import repository_options

    remote = {"trust_remote_code": getattr(config, "trust_remote_code", False)}
    remote |= repository_options(getattr(config, "model_init_kwargs", None), "trust_remote_code")
    try:
        limit = AutoConfig.from_pretrained(model, **remote).get_text_config().max_position_embeddings
        tokenizer = AutoTokenizer.from_pretrained(model, **remote)
    except (OSError, ValueError, AttributeError):
        return  # It has no limit, or is an adapter, or loading it will say what is wrong.
    template = ChatTemplate(tokenizer, config.chat_template_kwargs)

    def fits(length: int) -> bool:
        return not 0 < limit < min(length, config.max_prompt_length or length) + config.max_completion_length

    for location, row in rows.items():
        prompt = row["prompt"]
        if isinstance(prompt, str):
            text = prompt
        elif not tokenizer.chat_template:
            raise BadInput(f"{location}: the prompt is a chat, but the tokenizer of {model} has no chat template.")
        else:
            try:
                text = template.render(prompt)
            except (TemplateError, ValueError) as error:
                raise BadInput(f"{location}: the prompt does not fit the chat template of {model}: {error}") from error
        if fits(most_tokens_in(text)):  # Nearly all do, and are then tokenised only by the trainer.
            continue
        needs_bos = isinstance(prompt, str) and not has_bos(text, tokenizer.bos_token)
        ids = tokenizer(text, add_special_tokens=needs_bos, verbose=False)["input_ids"]
        if not fits(len(ids)):
            raise BadInput(
                f"{location}: the prompt has {len(ids):,} tokens. With a completion of "
                f"{config.max_completion_length:,}, that is over the model's context of {limit:,}. "
                "Lower max_completion_length, or set max_prompt_length."
            )


def most_tokens_in(text: str) -> int:
    """A token holds at least one byte, of the text as it is or as a tokenizer's normaliser has expanded it."""
    return max(len(each.encode(errors="replace")) for each in (text, normalize("NFKD", text))) + MAX_ADDED_TOKENS
