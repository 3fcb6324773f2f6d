"""Recording ms-swift's GRPO trainer and its subclasses."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ..private.hooks import after
from ..subjects.peers.conventions import SWIFT
from ..subjects.peers.swift import internals as swift
from ..trace.format import Sampled
from ..trace.values import as_data
from .notes import Notes, set_values
from .trl import TrlStep, TrlView

OWN_TEMPLATE = "ms-swift writes a prompt with a template of its own, and not with the tokenizer's."
# Its options that the oracle lacks: the stage that each acts at, and the values that change nothing
LACKING: dict[str, tuple[str, tuple[Any, ...]]] = {
    **dict.fromkeys(("multi_turn_scheduler", "use_gym_env", "async_generate", "dynamic_sample"), ("order", ())),
    **dict.fromkeys(("padding_free", "use_liger_kernel", "stop_words"), ("masks", ())),
    **dict.fromkeys(("kl_in_reward", "advantage_reweight", "teacher_model"), ("advantages", ())),
    **dict.fromkeys(("chord_sft_dataset", "sdar_loss_coef", "rollout_importance_sampling_mode"), ("loss", ())),
    "sequence_parallel_size": ("order", (1,)),
    "advantage_estimator": ("advantages", ("grpo",)),
    "scale_rewards": ("advantages", ("group", "batch", "none")),
}


class SwiftView(TrlView):
    conventions, drops_adapter = SWIFT, True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        configs = type(trainer.args).__mro__
        self.library_config = next(cls for cls in configs if cls.__module__.partition(".")[0] == "swift")
        self.adds_router_loss = False
        stops, tokenizer = trainer.template.template_meta.stop_words, trainer.template.tokenizer
        spelt = (tokenizer.encode(each, add_special_tokens=False) if isinstance(each, str) else each for each in stops)
        self.template_stop_ids = [ids[0] for ids in spelt if len(ids) == 1]

    def options(self) -> dict[str, Any]:
        own = super().options()
        own |= {name: own[theirs] for name, theirs in swift.RENAMED.items() if theirs in own}
        own |= {"use_bias_correction_kl": False, "top_k": max(own["top_k"] or 0, 0)}
        own |= {"vllm_importance_sampling_correction": False}
        # Where the oracle has no such value, `not_judged` says so.
        own["scale_rewards"] = "group" if own["scale_rewards"] == "gdpo" else own["scale_rewards"]
        own["importance_sampling_level"] = own["importance_sampling_level"].removesuffix("_token")
        return own

    def not_judged(self) -> Iterator[tuple[str, str]]:
        yield "prompts", OWN_TEMPLATE
        for name, (stage, neutral) in LACKING.items():
            if (value := getattr(self.trainer.args, name, None)) and value not in neutral:
                yield stage, f"The oracle has no {name}={value!r:.80}."
        yield from () if self.trainer.ref_adapter_name else super().not_judged()

    def watch(self, stack: ExitStack, notes: Notes) -> None:
        SwiftStep(stack, self.trainer, notes)


class SwiftStep(TrlStep):
    def watch_scoring(self, stack: ExitStack) -> None:
        self.losses: list[float] = []
        swift.after_scoring(stack, self.trainer, self.notes.safely(self.notes.add_micro_batch))
        after(stack, self.trainer, "training_step", lambda loss, *_, **__: self.losses.append(float(loss)))

    def watch_rewards(self, stack: ExitStack) -> None:
        swift.after_rewarding(stack, self.notes.safely(self.note_rewards))

    def note_rows(self, rows: Any) -> None:
        """A dataset may hold an answer after its prompt, which the trainer drops."""
        self.rows = as_data(rows)
        for row in self.rows:
            row["prompt"] = row["messages"][: -1 if row["messages"][-1]["role"] == "assistant" else None]

    def begin_draw(self, *_: Any, **__: Any) -> None:
        self.notes.begin_draw(self.rows, len(self.notes.step.micro_batches), is_episodes=False)

    def note_rewards(self, samples: list[Any], values: list[list[float]]) -> None:
        self.samples = samples
        # With the template's own decoding, the text may differ from TRL's, so only the tokens and columns are judged.
        arguments = {name: [each.extra.get(name) for each in samples] for name in samples[0].extra}
        arguments["completion_ids"] = [list(each.response_token_ids) for each in samples]
        texts = self.trainer.processing_class.batch_decode(arguments["completion_ids"], skip_special_tokens=True)
        arguments["completions"] = [[{"role": "assistant", "content": text}] for text in texts]
        values = [each if any(value == value for value in each) else [0.0] * len(each) for each in values]
        for name, column in zip(self.names, zip(*values, strict=True), strict=True):
            set_values(self.notes.given_to_reward(name, None, arguments), column)

    def end_draw(self, *_: Any, **__: Any) -> None:
        """With vLLM, or in several calls of `generate`, the tokens are taken as the rewards got them."""
        if len((draw := self.notes.draw).sampled) != len(draw.rows):
            pairs = ((each.encoded["input_ids"], list(each.response_token_ids)) for each in self.samples)
            draw.sampled = [Sampled(prompt_ids=both[: -len(ids)], ids=ids) for both, ids in pairs]

    def finish(self) -> None:
        by_sequence = self.trainer.args.importance_sampling_level != "token"
        self.notes.step.log |= swift.with_trl_meanings(self.metrics(), by_sequence) | {"loss": sum(self.losses)}
