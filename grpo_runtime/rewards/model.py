"""A reward model as a reward function."""

import os
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ..chat import CONTINUE, has_bos, template_arguments
from ..devices import NEURON, device_type
from ..options import Options
from .turns import AssistantTurn, turns_of


class RewardModel:
    """The first logit for the prompt and its completion.

    Each text is scored alone. A classifier finds its last token by its own pad id, which may be missing, be its EOS or
    differ from the tokenizer's, and some read padding whatever the mask says. It runs on the accelerator, unless that
    is Neuron, which would compile it for each length.
    """

    def __init__(self, model: Any, tokenizer: Any, config: Options) -> None:
        remote = {"trust_remote_code": getattr(config, "trust_remote_code", False)}
        if isinstance(model, str | os.PathLike):
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                model, num_labels=1, output_loading_info=True, **remote
            )
            if loading["missing_keys"]:
                raise ValueError(
                    f"{model.config.name_or_path} is not a reward model: it has no {min(loading['missing_keys'])}, "
                    "so its rewards would be random."
                )
        if not hasattr(model, "config") or not (tokenizer or model.config.name_or_path):
            raise ValueError(
                "A reward model must be a transformers model, with a tokenizer in reward_processing_classes."
            )
        self.__name__ = model.config.name_or_path.rstrip("/").rpartition("/")[2] or type(model).__name__
        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(model.config.name_or_path, **remote)
        self.model, self.config = model.eval(), config

    @torch.no_grad()
    def __call__(
        self, prompts: list[Any], completions: list[Any], assistant_turns: Any = None, **_: Any
    ) -> list[float]:
        if self.model.device.type == "cpu" and (kind := device_type(self.config.use_cpu)) != NEURON:
            self.model.to(kind)  # Only now has the trainer chosen this process's device.
        turns = turns_of(completions, assistant_turns)
        inputs = (self.encode(*each) for each in zip(prompts, completions, turns, strict=True))
        return torch.stack([self.model(**each.to(self.model.device)).logits[0, 0] for each in inputs]).tolist()

    def encode(self, prompt: Any, completion: Any, turn: AssistantTurn) -> Any:
        """Plain text gets the tokenizer's BOS, or its [CLS] and [SEP]. A chat template writes its own."""
        tokenizer, text = self.tokenizer, prompt + completion
        if isinstance(text, str):
            has_them = has_bos(text, tokenizer.bos_token, tokenizer.cls_token)
        else:
            continued = template_arguments(prompt, self.config.chat_template_kwargs)[CONTINUE]
            if continued in (True, "content"):  # They are one turn.
                text = [*prompt[:-1], prompt[-1] | {"content": turn.text}]
            elif continued:  # In its reasoning, which a parsed message has in that field, and any other in its text
                message = completion[-1] if continued in completion[-1] else completion[-1] | {"content": turn.text}
                text = [*prompt[:-1], message]
            options = (self.config.chat_template_kwargs or {}) | {CONTINUE: False, "add_generation_prompt": False}
            text, has_them = tokenizer.apply_chat_template(text, tokenize=False, **options), True
        return tokenizer(text, add_special_tokens=not has_them, return_tensors="pt")
