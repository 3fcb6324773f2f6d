"""A reward model as a reward function, read as TRL reads it."""

import os
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ..options import Options


class RewardModel:
    """The first logit for the prompt and its completion. It runs on a GPU if there is one, and else on the host."""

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
        if self.tokenizer.pad_token_id is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id  # It finds the last token by this.
        self.model, self.config = model.eval(), config

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        if self.model.device.type == "cpu" and torch.cuda.is_available() and not self.config.use_cpu:
            self.model.cuda()  # Only now has the trainer chosen this process's GPU.
        texts = [self.text_of(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        rewards, size = [], self.config.per_device_train_batch_size
        for start in range(0, len(texts), size):
            inputs = self.tokenizer(
                texts[start : start + size],
                return_tensors="pt",
                padding=True,
                padding_side="right",
                add_special_tokens=False,
            )
            rewards += self.model(**inputs.to(self.model.device)).logits[:, 0].tolist()
        return rewards

    def text_of(self, conversation: Any) -> str:
        if isinstance(conversation, str):
            return conversation
        return self.tokenizer.apply_chat_template(
            conversation, tokenize=False, **(self.config.chat_template_kwargs or {})
        )
