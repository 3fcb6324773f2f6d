"""A job in the terms of a plain training script: a model to call `generate` on, and a reward of one text."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

from .job import Job, Unsupported
from .results import Mismatch

# A prompt that is text is formatted already, so a script that makes it a user's message gets it back as it was.
AS_IT_IS = "{% for message in messages if message.role == 'user' %}{{ message.content }}{% endfor %}"


class Script:
    """Give a script `model`, `tokenizer`, `rows` and `reward`, and have it call `report` after each step."""

    def __init__(self, job: Job, takes_chats: bool = False) -> None:
        if len(job.reward_funcs) > 1:
            raise Unsupported("Script has one reward. To check several, have the trainer call job.reward_funcs.")
        has_chats = any(not isinstance(row["prompt"], str) for row in job.rows)
        if has_chats and not takes_chats:
            raise Unsupported("The prompts are lists of messages. If the trainer takes those, set takes_chats=True.")
        self.job, self.rows, self.tokenizer = job, job.rows, job.load_tokenizer()
        self.model = job.load_model().to(job.device)
        if job.device != "cpu":  # On a device that is not built into PyTorch, `to` unties the head from the embeddings.
            self.model.tie_weights()
        if not has_chats:
            added = self.tokenizer.decode(self.tokenizer("")["input_ids"])
            self.tokenizer.chat_template = added + AS_IT_IS
        self.unrewarded: list[list[int]] = []
        self.rewards: dict[tuple[int, str], float] = {}
        # A method, so that a copy of the model samples from its own weights
        self.model.generate = MethodType(lambda *args, **kwargs: self.generate(*args, **kwargs), self.model)

    def generate(self, model: Any, inputs: Any = None, generation_config: Any = None, **options: Any) -> Any:
        """As transformers does it, but with the job's recorded tokens if it has any."""
        from transformers.generation import GenerateDecoderOnlyOutput

        def setting(name: str) -> Any:
            values = options.get(name), *(getattr(each, name, None) for each in configs)
            return next((value for value in values if value is not None), None)

        configs, stops = (generation_config, model.generation_config), []
        if (declared := setting("eos_token_id")) is not None:
            stops = [declared] if isinstance(declared, int) else list(declared)
        ids_BL = options.pop("input_ids") if inputs is None else inputs
        if not self.job.sampler:
            output = type(model).generate(model, input_ids=ids_BL, generation_config=generation_config, **options)
            sampled = getattr(output, "sequences", output)[:, ids_BL.shape[1] :].tolist()
            self.unrewarded += [up_to_stop(tokens, stops) for tokens in sampled]
            return output
        if setting("output_scores") or setting("output_logits"):
            raise Unsupported("Recorded completions have no scores. Take the old log-probs from a forward pass.")

        mask_BL, copies = options.get("attention_mask"), setting("num_return_sequences") or 1
        mask_BL = ids_BL.new_ones(ids_BL.shape) if mask_BL is None else mask_BL
        ids_BL, mask_BL = ids_BL.repeat_interleave(copies, 0), mask_BL.repeat_interleave(copies, 0)
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(ids_BL, mask_BL, strict=True)]
        completions = [up_to_stop(raw[: setting("max_new_tokens")], stops) for raw in self.job.sampler(prompts)]
        self.unrewarded += completions
        width, padding = max(map(len, completions)), [setting("pad_token_id")]
        pairs = zip(ids_BL.tolist(), completions, strict=True)
        sequences = ids_BL.new_tensor([ids + tokens + padding * (width - len(tokens)) for ids, tokens in pairs])
        return GenerateDecoderOnlyOutput(sequences=sequences) if setting("return_dict_in_generate") else sequences

    def reward(self, text: str, row: Mapping[str, Any]) -> float:
        """Of one completion's text. `row` is the one of `rows` that it answers."""
        wanted = self.bare(text)
        tokens = next((each for each in self.unrewarded if self.bare(self.tokenizer.decode(each)) == wanted), None)
        if tokens is not None:
            self.unrewarded.remove(tokens)
            completion = text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
            columns = {"prompts" if name == "prompt" else name: [value] for name, value in row.items()}
            (score,) = self.job.reward_funcs[0](completions=[completion], completion_ids=[tokens], **columns)
            if score is None:
                raise Unsupported("This reward leaves completions unscored. To check that, call job.reward_funcs.")
            self.rewards[row["key"], text] = score
        if (row["key"], text) not in self.rewards:  # A script may ask again, for its log.
            cause = "Decode only what comes after the prompt, and sample with the `generate` of Script's model."
            raise Mismatch("rewards", f"The reward was given {text!r}, which is the text of no completion.", cause)
        return self.rewards[row["key"], text]

    def bare(self, text: str) -> str:
        """Enough to tell which completion it is. Whether it was decoded rightly is for the job's reward to see."""
        for token in self.tokenizer.added_tokens_decoder.values():
            text = text.replace(token.content, "")
        return "".join(text.split())

    def report(self, optimizer: Any, **log: Any) -> None:
        """After `optimizer.step()`. The log has TRL's names: `loss`, `grad_norm` before clipping, and any others."""
        self.job.report(self.model, log, moments=optimizer)


def up_to_stop(tokens: list[int], stops: list[int]) -> list[int]:
    return list(tokens[: next((place + 1 for place, token in enumerate(tokens) if token in stops), None)])
