"""An adapter for grpo-check. It passes as it is. Put your trainer in at the three places marked CHANGE."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from conformance import Job, Script


class Adapter:
    conformance: ClassVar = {
        # CHANGE 1: the options that `train` below hands on, under the names of trl.GRPOConfig. It gets no others.
        # The first five are required. Each that you add, such as "beta" or "num_iterations", runs more scenarios.
        "takes": [
            *("num_generations", "per_device_train_batch_size", "max_completion_length", "learning_rate", "max_steps"),
            "temperature",
        ],
        # CHANGE 2: what your trainer has at one value. Any other option is taken to be off. If you are not sure, leave
        # these: the first run says in one line what to put here. transformers samples with top_k=50 unless it is told.
        "fixed": {"optim": "adamw_torch", "weight_decay": 0.01, "max_grad_norm": 1.0, "loss_type": "grpo"},
        "decay_all_weights": True,
    }

    def train(self, job: Job) -> None:
        script, options = Script(job, takes_chats=False), job.options
        # CHANGE 3: call your trainer here, and delete `plain_grpo`.
        plain_grpo(
            script.model,  # Call its `generate` as you always do.
            script.tokenizer,
            script.rows,  # Each has a "prompt". Take them in order, and start again at the end.
            reward=script.reward,  # reward(text, row), for each completion
            after_step=script.report,  # after_step(optimizer, loss=..., grad_norm=...), with the norm before clipping
            steps=options["max_steps"],
            prompts_per_step=options["per_device_train_batch_size"] // options["num_generations"],
            learning_rate=options["learning_rate"],
            num_return_sequences=options["num_generations"],
            max_new_tokens=options["max_completion_length"],
            temperature=options["temperature"],
        )


def plain_grpo(
    model: Any,
    tokenizer: Any,
    rows: list[dict[str, Any]],
    reward: Callable[..., float],
    after_step: Callable[..., None],
    steps: int,
    prompts_per_step: int,
    learning_rate: float,
    **sampling: Any,
) -> None:
    """On-policy GRPO, a group at a time."""
    optimizer = torch.optim.AdamW(model.eval().parameters(), learning_rate)
    stops = torch.tensor(model.generation_config.eos_token_id, device=model.device)
    for step in range(steps):
        optimizer.zero_grad()
        losses = []
        for index in range(step * prompts_per_step, (step + 1) * prompts_per_step):
            row = rows[index % len(rows)]
            prompt = tokenizer(row["prompt"], return_tensors="pt").to(model.device)
            sequences = model.generate(**prompt, do_sample=True, top_k=0, top_p=1.0, min_p=0.0, **sampling)
            tokens = sequences[:, prompt["input_ids"].shape[1] :]
            is_stop = torch.isin(tokens, stops).int()
            mask = is_stop.cumsum(1) - is_stop == 0

            texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
            rewards = torch.tensor([reward(text, row) for text in texts], device=model.device)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

            logits = model(input_ids=sequences).logits[:, -tokens.shape[1] - 1 : -1] / sampling["temperature"]
            log_probs = logits.log_softmax(2).gather(2, tokens[..., None])[..., 0]
            ratios = (log_probs - log_probs.detach()).exp()
            losses.append(-(advantages * (ratios * mask).sum(1) / mask.sum(1)).mean())
        loss = torch.stack(losses).mean()
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        after_step(optimizer, loss=loss.item(), grad_norm=grad_norm.item())
