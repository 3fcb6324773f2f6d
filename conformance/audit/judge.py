"""Judging a trace step by step, from its raw rows and its options."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..api.declaration import Declaration
from ..api.results import CannotRun, Stage
from ..oracle import load as oracle
from ..trace.folder import Trace
from ..trace.format import Draw, Step
from .inputs import EPISODES, Inputs
from .learning import Learning
from .ledger import TOO_COARSE, CannotJudge, Ledger, agreed, differs
from .membership import RolloutInUse
from .model import RecordedModel
from .objective import (
    Member,
    Objective,
    advantage_findings,
    log_prob_findings,
    old_log_prob_findings,
    rollout_metric_findings,
)
from .optimizer import Update, continuity_findings
from .options import config_for, for_patterns, lacking
from .order import Order
from .policies import Policies
from .replay import Part, Replay
from .sampling import Samples, setting_findings
from .scoring import Scorer

NO_REFERENCE = "The trace does not give the reference policy. Call record before any training, and include each sync."
SAMPLED_EARLIER = (
    "The rollout that it trains on was sampled in a step that could not be judged, or is not in the trace."
)
EARLIER_DIFFERS = "The tokens differ, so nothing after them can be compared."


@dataclass
class Sources:
    """What the user gives beside the trace."""

    base: str | None = None
    checkpoint: str | None = None
    device: str | None = None
    declaration: Declaration | None = None


def device_named(name: str | None) -> torch.device:
    try:
        return torch.zeros(
            1, dtype=torch.float64, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise CannotRun(f"The oracle cannot run on {name or 'cuda'}: {error!s:.200} Give --device cpu.") from error


class Judge:
    def __init__(self, trace: Trace, sources: Sources) -> None:
        self.trace, self.header, self.tokenizer = trace, trace.header, trace.tokenizer()
        self.device = device_named(sources.device)
        self.policies = Policies(trace, RecordedModel(trace, self.device, sources.base, sources.checkpoint))
        self.declaration, self.config = sources.declaration or Declaration(), config_for(self.header, {})
        self.replays = {
            "exact": Replay(self.config, self.declaration, "exact", self.tokenizer),
            "rounded": Replay(self.config, self.declaration, "rounded", self.tokenizer),
        }
        self.ledger, self.order, self.samples = Ledger(), Order(self.header.dataset_rows), Samples()
        self.learning = Learning(self.tokenizer)
        self.rollout: RolloutInUse | None = None
        self.last_drawn_at: int | None = None
        self.is_served = False
        self.entropy_coefs: dict[int, tuple[float, float]] = {}  # An adaptive one, and what is applied, by step

    def run(self, on_step: Callable[[int], None] = lambda _: None) -> None:
        for number in self.trace.steps:
            on_step(number)
            self.judge(self.trace.step(number))
        self.ledger.note_of_the_run(
            [*self.order.last_findings(self.config), *self.samples.last_findings(self.is_served)]
        )

    @contextmanager
    def judging(self, stage: Stage) -> Iterator[None]:
        """What the oracle cannot do leaves a stage unchecked, and is no verdict on the trainer."""
        try:
            yield
        except CannotJudge as error:
            self.ledger.block(error.stage, str(error))
        except CannotRun:
            raise
        except Exception as error:
            self.ledger.block(stage, f"The oracle failed: {type(error).__name__}: {error!s:.300}")

    def judge(self, step: Step) -> None:
        ledger, self.config = self.ledger, config_for(self.header, step.options)
        self.options, self.inputs = (
            for_patterns(self.config, self.header),
            Inputs(self.header, self.config, self.tokenizer, step.time),
        )
        ledger.begin(step.step)
        if step.step - 1 not in self.trace.steps:
            self.rollout = self.last_drawn_at = None
        for stage, reason in [*step.not_recorded.items(), *lacking(self.header, self.config, self.declaration)]:
            ledger.block(stage, reason)
        self.scorer: Scorer | None = None
        with self.judging("log-probs"):
            if "log-probs" not in ledger.blocked:
                self.scorer = self.policies.scorer_for(step, self.config, self.sampled_at(step))
        if self.config.beta and not (self.scorer and "reference" in self.scorer.versions):
            ledger.block("advantages" if self.header.algorithm == "rloo" else "loss", NO_REFERENCE)
        for replay in self.replays.values():
            replay.args, replay.scorer = self.config, self.scorer
            replay.rollout_metrics.clear()

        found = None
        with self.judging("order"):
            found = None if "order" in ledger.blocked else self.follow(step)
        if found is None:
            self.rollout = None
        elif "masks" not in ledger.blocked:
            self.judge_objective(step, *found)
        self.judge_update(step)
        self.learning.observe_step(step, self.config)

    def sampled_at(self, step: Step) -> int | None:
        """With vllm_overlap a rollout is sampled while the one before is trained on."""
        return self.last_drawn_at if vars(self.config).get("vllm_overlap") and step.step > 1 else step.step

    def follow(self, step: Step) -> tuple[list[Member], list[tuple[RolloutInUse, Part]]]:
        """Go through the step's draws and micro-batches as they came."""
        members, parts, ledger = list[Member](), list[tuple[RolloutInUse, Part]](), self.ledger
        self.check_count(step)
        for index, of_ranks in enumerate(step.micro_batches or [[]]):
            if draws := [draw for draw in step.draws if draw.position == index]:
                self.roll_out(step, draws)
            elif self.rollout and self.rollout.is_used_up(self.config):
                ledger.add([differs("order", "A rollout is trained on more often than the options say.")])
                self.rollout = None
            if not (rollout := self.rollout):
                ledger.block("masks", SAMPLED_EARLIER)
                continue
            if not rollout.has_log_probs:
                ledger.block("loss", SAMPLED_EARLIER)
            rollout.begin_micro_batch(self.config)
            # The entropy's quantile is over all processes.
            is_joint = vars(self.config).get("top_entropy_quantile", 1) < 1
            of_ranks = [[sample for each in of_ranks for sample in each]] if is_joint else of_ranks
            for samples in of_ranks:
                rows = [rollout.take(sample) for sample in samples]
                for sample, row in zip(samples, rows, strict=True):
                    if row is None:
                        ledger.add(rollout.mismatch(sample, self.inputs))
                        ledger.block("masks", EARLIER_DIFFERS)
                    else:
                        members.append(Member(sample, rollout, row))
                share = 1 / len(step.micro_batches) / len(of_ranks)
                parts.append((rollout, Part(None, [row for row in rows if row is not None], share, index, samples)))
        ledger.add([agreed("masks", "The sampled tokens are those that are trained on.")])
        return members, parts

    def check_count(self, step: Step) -> None:
        config, ledger = self.config, self.ledger
        sizes = [sum(map(len, of_ranks)) for of_ranks in step.micro_batches]
        accumulation, size = config.gradient_accumulation_steps, config.micro_batch_size
        may_end_early = config.micro_batches_per_rollout * config.num_iterations % accumulation
        if not sizes:
            ledger.block("masks", "The trace does not say which completions were trained on.")
        elif len(sizes) < accumulation and may_end_early:
            ledger.block("loss", "An epoch's end cuts the step short, and trainers differ on what that should do.")
        elif sizes != [size] * accumulation:
            if not self.declaration.selection:
                message = (
                    f"The step has micro-batches of {sizes} completions, and the options give {accumulation} of {size}."
                )
                ledger.add([differs("masks", message)])
            ledger.block("loss", "Its micro-batches have other sizes than the options give.")

    def roll_out(self, step: Step, draws: list[Draw]) -> None:
        ledger, config = self.ledger, self.config
        if self.rollout and not self.rollout.is_used_up(config):
            cause = "A resume samples again, or the trainer has another count of micro-batches for a rollout."
            ledger.add([differs("order", "A rollout is sampled while the last one is still in use.", cause)])
        drawn = []
        for draw in draws:
            ledger.add(self.order.findings(draw, step.step, config))
            drawn.append(self.inputs.trajectories(draw))
            ledger.add(self.inputs.findings(draw, drawn[-1]))
            with self.judging("sampling"):
                self.judge_samples(step, draw, drawn[-1])
        self.last_drawn_at, stop_ids = step.step, self.inputs.stop_ids(draws[0])
        exact, rounded = (each.replayed(drawn, list(draws[0].rewards), stop_ids) for each in self.replays.values())
        if self.replays["exact"].draws:
            ledger.add([differs("order", "More rollouts are sampled than dynamic sampling needs.")])
        self.rollout = RolloutInUse(exact, rounded, has_log_probs=self.scorer is not None)
        self.learning.observe_rollout(
            step.step, draws[0], drawn[0], self.replays["exact"], exact if len(draws) == 1 else None
        )

    def judge_samples(self, step: Step, draw: Draw, trajectories: list[Any]) -> None:
        if draw.is_episodes:
            raise CannotJudge("sampling", EPISODES)
        self.ledger.add(setting_findings(draw, self.config))
        if self.scorer and "sampling" not in self.ledger.blocked:
            if self.sampled_at(step) != step.step and "sampler" not in self.scorer.versions:
                raise CannotJudge("sampling", "It was sampled ahead, by weights that are not in the trace.")
            self.is_served |= any(each.sampler_log_probs for each in trajectories)
            self.ledger.add(self.samples.findings(trajectories, self.scorer, self.config, self.tokenizer))

    def judge_objective(self, step: Step, members: list[Member], parts: list[tuple[RolloutInUse, Part]]) -> None:
        ledger = self.ledger
        with self.judging("advantages"):
            ledger.add(advantage_findings(members, self.options, self.tokenizer))
            ledger.add(
                rollout_metric_findings(step, self.replays["exact"], self.options) if len(step.draws) == 1 else ()
            )
        with self.judging("log-probs"):
            ledger.add(log_prob_findings(members, self.scorer, self.options, self.tokenizer) if self.scorer else ())
            ledger.add(old_log_prob_findings(members, self.options) if self.scorer else ())
        judged, is_noisy = ledger.of_step("log-probs"), bool(step.dropout or (self.scorer and not self.scorer.is_fp32))
        for replay in self.replays.values():
            replay.takes_ratios = is_noisy and judged is not None and not judged.fails
        with self.judging("loss"):
            if "loss" in ledger.blocked:
                return
            self.set_entropy_coef(step)
            objective = Objective.of(step, self.replays, parts, self.options)
            self.adapt_entropy_coef(step, objective)
            if self.header.conventions.get("logged_loss", "objective") == "objective":
                ledger.add(objective.loss_findings())
            ledger.add(objective.metric_findings(self.config))
            gradients, shapes = (self.trace.tensors(step.step, kind) for kind in ("gradient", "after"))
            if self.header.precision == "fp16" and not all(each.isfinite().all() for each in gradients.values()):
                raise CannotJudge("gradient", "It overflowed in fp16, so loss scaling skips the step.")
            previous = self.trace.tensors(step.step - 1, "gradient") if step.step - 1 in self.trace.steps else {}
            ledger.add(objective.gradient_findings(gradients, shapes, previous))
            for finding in filter(None, [ledger.of_step("loss"), ledger.of_step("gradient")]):
                finding.cause = finding.cause or objective.reference_cause(self.config)
            self.excuse_other_forms()

    def set_entropy_coef(self, step: Step) -> None:
        applied = vars(self.config).get("entropy_coef", 0.0)
        if vars(self.config).get("use_adaptive_entropy"):
            self.entropy_coefs[1] = applied, 0.0
            if step.step not in self.entropy_coefs:
                raise CannotJudge("loss", "An adaptive entropy coefficient is followed only from step 1.")
            applied = self.entropy_coefs[step.step][1]
        for replay in self.replays.values():
            replay.entropy_coef = applied

    def adapt_entropy_coef(self, step: Step, objective: Objective) -> None:
        if (
            vars(self.config).get("use_adaptive_entropy")
            and "bonus_entropy" in (logged := list(objective.exact.logged.values()))[0]
        ):
            entropy = oracle.module("metrics").update_metrics(logged, by_micro_batch=False)["bonus_entropy"]
            adapted = oracle.module("objective").adapted_entropy_coef
            self.entropy_coefs[step.step + 1] = adapted(self.entropy_coefs[step.step][0], entropy, self.config)

    def excuse_other_forms(self) -> None:
        """A right trainer may keep its advantages or log-probs in another form, such as negated."""
        gradient = self.ledger.of_step("gradient")
        if not gradient or gradient.fails or self.ledger.has_gap("gradient"):
            return
        for finding in filter(None, [self.ledger.of_step("advantages"), self.ledger.of_step("log-probs")]):
            if finding.fails and (finding.error or 0) > TOO_COARSE:  # The gradient would have shown that much.
                self.ledger.excuse(finding, "The trainer keeps them in another form, and the gradient is right.")

    def judge_update(self, step: Step) -> None:
        with self.judging("update"):
            if "update" not in self.ledger.blocked:
                update = Update(self.trace, step, self.config, self.options)
                self.ledger.add(update.findings())
                self.learning.lost_updates += [] if update.lost is None else [update.lost]
        with self.judging("optimizer state"):
            if "optimizer state" not in self.ledger.blocked:
                self.ledger.add(continuity_findings(self.trace, step))
