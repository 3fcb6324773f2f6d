"""An adapter that uses the job as it comes, in token ids: a bare loop of on-policy DAPO with SGD.

For a script that calls `generate` and has Adam, start from `grpo-check --new-adapter`.

grpo-check examples/adapter.py:BareLoop
"""

import torch

from conformance import Job, Unsupported


class BareLoop:
    conformance = {
        "takes": [
            *("num_generations", "per_device_train_batch_size", "max_completion_length", "learning_rate", "max_steps"),
            "temperature",
        ],
        "fixed": {"loss_type": "dapo", "optim": "sgd"},
        "std_epsilon": 1e-6,
    }

    def train(self, job: Job) -> None:
        options = job.options
        if options["max_steps"] > 1:
            raise Unsupported("Only one step is taken.")
        if job.sampler is None or len(job.reward_funcs) > 1 or not isinstance(job.rows[0]["prompt"], str):
            raise Unsupported("Only recorded rollouts of plain prompts, with one reward, are handled.")

        model, tokenizer = job.load_model(), job.load_tokenizer()
        group_size = options["num_generations"]
        rows = [row for row in job.rows for _ in range(group_size)][: options["per_device_train_batch_size"]]
        prompts = [tokenizer(row["prompt"])["input_ids"] for row in rows]
        completions = []
        for raw in job.sampler(prompts):
            stops = [place for place, token in enumerate(raw) if token in model.generation_config.eos_token_id]
            completions.append(raw[: stops[0] + 1] if stops else raw)

        texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
        scores = job.reward_funcs[0](completions=texts, completion_ids=completions, key=[row["key"] for row in rows])
        if None in scores:
            raise Unsupported("Every completion must be scored.")
        rewards = torch.tensor(scores, dtype=torch.float64).view(-1, group_size)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

        loss = torch.zeros(())
        for prompt, tokens, advantage in zip(prompts, completions, advantages.flatten().tolist(), strict=True):
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] / options["temperature"]
            log_probs = logits.log_softmax(-1)[range(len(tokens)), tokens]
            loss = loss - advantage * (log_probs - log_probs.detach()).exp().sum() / sum(map(len, completions))
        loss.backward()
        torch.optim.SGD(model.parameters(), options["learning_rate"]).step()
        job.report(model, {"loss": loss.item()})
