"""Every scenario must fail on a fault of the kind that it is there for, and name the right stage."""

from pathlib import Path

import pytest
import torch
from helpers import import_fork

from conformance.judging import judge
from conformance.subjects.neuron import NeuronSubject
from conformance.subjects.reference import ReferenceSubject
from neuron_impl import attention, cache, decoding, packing, policy, recompute, sampler, trainer
from scenarios import CATALOGUE

LOSS = "(losses_BT * batch.shares_BT).sum() / rollouts_per_update"
STEP = "        self.optimizer.step()\n"
PROBS = "probs_GV = next_token_probs(logits_GV, config.temperature, config.top_k, config.top_p, config.min_p)"
MEAN_OF_MEANS = "(losses_BT * batch.mask_BT).sum() / batch.mask_BT.sum() / args.gradient_accumulation_steps"
TO_BF16 = "        for w in self.weights.values(): w.data = w.data.bfloat16().float()\n"

# scenario, the stage that must be named, and a change to one file of the reference
IN_THE_REFERENCE = [
    ("objective/dapo", "loss", "objective.py", "mask_BT / mask_BT.sum().clamp(min=1)", "mask_BT / mask_BT.numel()"),
    ("objective/dapo", "gradient", "trainer.py", "loss.backward()", "(1.001 * loss).backward()"),
    ("objective/dapo", "advantages", "advantages.py", "(count - 1).clamp", "count.clamp"),
    ("objective/dapo", "masks", "sampling.py", "tokens[: index + 1]", "tokens[: max(index, 1)]"),
    ("objective/dapo", "update", "trainer.py", STEP, ""),
    ("objective/dapo", "update", "trainer.py", STEP, "        for w in self.weights.values(): w.data /= 0\n"),
    ("objective/grpo", "gradient", "objective.py", "/ completions\n", "/ (completions - 1)\n"),
    ("objective/dr-grpo", "loss", "objective.py", "(completions * max_completion_length)", "max_completion_length"),
    ("objective/kl", "loss", "trainer.py", "weight.detach().clone()", "weight.detach()"),
    ("objective/kl", "gradient", "objective.py", "kl_BT * ratio_BT", "kl_BT * ratio_BT.detach()"),
    ("objective/kl-uncorrected", "gradient", "objective.py", "if config.use_bias_correction_kl:", "if True:"),
    ("objective/lora-kl", "loss", "trainer.py", "weight.detach().clone()", "weight.detach() * 0"),
    (
        "objective/clip",
        "loss",
        "objective.py",
        "log_probs_BT - old_log_probs_BT",
        "log_probs_BT - log_probs_BT.detach()",
    ),
    ("objective/clip-higher", "loss", "objective.py", "clamp(1 - low, 1 + high)", "clamp(1 - low, 1 + low)"),
    ("objective/rollout-over-two-steps", "loss", "trainer.py", LOSS, "(losses_BT * batch.shares_BT).sum()"),
    ("objective/two-rollouts-in-a-step", "loss", "trainer.py", LOSS, "(losses_BT * batch.shares_BT).sum()"),
    ("objective/kl-reused", "loss", "objective.py", "if config.use_bias_correction_kl:", "if (ratio_BT != 1).any():"),
    (
        *("objective/small-gradient", "update", "trainer.py", STEP),
        "        for w in self.weights.values(): w.grad *= args.max_grad_norm / grad_norm\n" + STEP,
    ),
    ("rewards/flat-group-kl", "loss", "objective.py", "beta * kl_BT", "beta * kl_BT * (advantages_B[:, None] != 0)"),
    (
        "logprobs/temperature-old-and-reference",
        "loss",
        "trainer.py",
        "self.args.temperature)",
        "1 if weights else self.args.temperature)",
    ),
    (
        *("logprobs/temperature-old-and-reference", "loss", "trainer.py", "self.args.temperature)"),
        "self.args.temperature if weights or torch.is_grad_enabled() else 1)",
    ),
    (
        *("masks/truncated-kl", "loss", "trainer.py", LOSS),
        LOSS + " + 0.01 * ((batch.ref_log_probs_BT - log_probs_BT)[~batch.mask_BT.any(1)] ** 2).sum()",
    ),
    ("masks/all-truncated", "loss", "objective.py", "mask_BT.sum().clamp(min=1)", "mask_BT.sum()"),
    ("sampling/independent", "sampling", "sampling.py", "[seed, rollout, prompt, sample]", "[seed, prompt, sample]"),
    ("sampling/independent", "sampling", "sampling.py", "rollout, prompt, sample]", "rollout, prompt, sample // 2]"),
    ("objective/gradient-clipping", "update", "trainer.py", "args.max_grad_norm or math.inf", "math.inf"),
    ("objective/schedule", "update", "trainer.py", STEP, "        self.schedule.step()\n" + STEP),
    ("objective/adamw", "update", "building.py", '"weight_decay": 0.0', '"weight_decay": config.weight_decay'),
    ("objective/adamw", "update", "building.py", "torch.optim.AdamW", "torch.optim.Adam"),
    ("objective/bf16", "gradient", "trainer.py", "loss.backward()", "(1.25 * loss).backward()"),
    ("objective/bf16-small-step", "update", "trainer.py", STEP, STEP + TO_BF16),
    ("rewards/scale-batch", "advantages", "advantages.py", "rewards_PG.flatten()", "advantages_PG.flatten()"),
    ("rewards/scale-none", "advantages", "advantages.py", 'scale == "group"', 'scale != "batch"'),
    ("rewards/weights", "rewards", "advantages.py", "(rewards_BF * weights_F)", "rewards_BF"),
    ("rewards/unscored", "rewards", "advantages.py", "unscored_B, torch.nan", "unscored_B, 0"),
    (
        "rewards/flat-group",
        "advantages",
        "advantages.py",
        "nan_to_num(nan=0.0)",
        "where(sample_std(rewards_PG) > 1e-9, 1)",
    ),
    ("rewards/tiny-spread", "advantages", "advantages.py", "STD_EPSILON = 1e-4", "STD_EPSILON = 1e-6"),
    ("logprobs/temperature", "log-probs", "objective.py", "(logits_BTV / temperature)", "logits_BTV"),
    (
        *("logprobs/unfiltered", "log-probs", "trainer.py", "targets_BT - 1].float()"),
        "targets_BT - 1].float(); logits_BTV = logits_BTV - 9 * (logits_BTV < logits_BTV.topk(5).values[..., -1:])",
    ),
    (
        "logprobs/gpt2",
        "log-probs",
        "trainer.py",
        '"use_cache": False',
        '"position_ids": torch.arange(ids_BL.shape[1])[None] + 1',
    ),
    ("masks/every-stop-token", "masks", "prompts.py", "*(declared if isinstance(declared, list) else [declared])", ""),
    ("masks/chat", "masks", "prompts.py", "tokenizer(text, add_special_tokens=False)", "tokenizer(text)"),
    ("masks/chat", "masks", "prompts.py", "    if chat:", "    if False:"),
    (
        "masks/truncated",
        "masks",
        "trainer.py",
        "tokens[-1] in self.stop_ids",
        "len(tokens) < args.max_completion_length",
    ),
    ("masks/truncated-per-completion", "loss", "objective.py", "len(mask_BT)", "mask_BT.any(dim=1).sum()"),
    (
        "invariance/padding",
        "loss",
        "objective.py",
        "mask_BT.sum().clamp(min=1)",
        "mask_BT.sum() * 8 / max_completion_length",
    ),
    (
        *("invariance/pad-is-eos", "masks", "trainer.py", "        if args.mask_truncated_completions:"),
        "        mask_BT &= pad_sequence([torch.tensor(t) for t in completion_ids], True) != tokenizer.pad_token_id\n"
        "        if args.mask_truncated_completions:",
    ),
    (
        "invariance/row-order",
        "advantages",
        "trainer.py",
        "args.scale_rewards).flatten()",
        "args.scale_rewards).T.flatten()",
    ),
    ("invariance/micro-batches-dapo", "loss", "trainer.py", LOSS, MEAN_OF_MEANS),
    ("invariance/micro-batches-grpo", "loss", "trainer.py", LOSS, MEAN_OF_MEANS),
    ("invariance/micro-batches-dr-grpo", "loss", "trainer.py", LOSS, LOSS + " / args.gradient_accumulation_steps"),
    ("metrics/logged-values", "metrics", "metrics.py", "1 - fmean(finished)", "fmean(finished)"),
    ("sampling/temperature", "sampling", "sampling.py", PROBS, PROBS.replace("config.temperature", "1")),
    ("sampling/temperature", "sampling", "sampling.py", PROBS, PROBS.replace("config.top_k", "config.top_k or 50")),
    ("sampling/temperature", "sampling", "sampling.py", "[seed, rollout, prompt, sample]", "[seed, rollout, prompt]"),
    ("sampling/top-k", "sampling", "sampling.py", "min(top_k, ", "min(top_k + 1, "),
    ("sampling/top-p", "sampling", "sampling.py", "needed_B1 - 1", "(needed_B1 - 2).clamp(min=0)"),
    ("sampling/min-p", "sampling", "sampling.py", "min_p * probs_BV.amax(", "min_p * probs_BV.mean("),
    ("sampling/all-filters", "sampling", "sampling.py", "kept_BV / kept_BV.sum(dim=-1, keepdim=True)", "kept_BV"),
    (
        *("sampling/fresh-weights", "sampling", "trainer.py", "LocalSampler(self.model,"),
        "LocalSampler(__import__('copy').deepcopy(self.model),",
    ),
]


def wrap(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: change(original, *args, **kwargs))


def window_ignored(patch):
    patch.setattr(attention.LayerRule, "sees", lambda self, query, key: key <= query)


def head_without_the_model(patch):
    patch.setattr(policy.Policy, "logits", lambda self, hidden: self.model.lm_head(hidden).float())


def packed_regardless(patch):
    """The probe is off for all of these."""


def embeddings_untied(patch):
    def untie(move, moved, device):
        moved.lm_head.weight = torch.nn.Parameter(moved.lm_head.weight.detach().clone())

    wrap(patch, trainer, "move", untie)


def history_dropped(patch):
    wrap(patch, packing, "block_histories", lambda find, *args: (find(*args)[0], find(*args)[1] * 0 + packing.NOWHERE))


def chunks_detached(patch):
    wrap(
        patch,
        recompute.Recompute,
        "__call__",
        lambda call, self, function, hidden, *rest, **more: call(
            self, function, hidden.detach() if hidden.ndim == 2 else hidden, *rest, **more
        ),
    )


def no_gradient_without_checkpointing(patch):
    wrap(
        patch,
        policy.Policy,
        "hidden",
        lambda hidden, self, *args: (
            hidden(self, *args) if "forward" in vars(self.decoder.layers[0]) else hidden(self, *args).detach()
        ),
    )


def position_stuck(patch):
    wrap(patch, decoding, "positions", lambda positions, progress, wave: positions(progress, wave) - progress.step_1)


def cache_not_written(patch):
    def forget(attend, self, *args):
        output = attend(self, *args)
        self.stored[-1] = self.own_caches[len(self.stored) - 1]
        return output

    wrap(patch, cache.DecodeLayout, "attend", forget)


def first_prompt_in_every_wave(patch):
    first = []
    wrap(
        patch,
        sampler.LocalSampler,
        "sample_wave",
        lambda sample, self, prompts, *rest: sample(self, first.append(prompts) or first[0], *rest),
    )


IN_THE_STATIC_TRAINER = [
    ("logprobs/mistral", "log-probs", window_ignored),
    ("logprobs/qwen2", "log-probs", window_ignored),
    ("logprobs/gemma2-bf16", "log-probs", window_ignored),
    ("logprobs/gemma2", "log-probs", head_without_the_model),
    ("logprobs/granite", "log-probs", head_without_the_model),
    ("logprobs/lfm2", "log-probs", packed_regardless),
    ("logprobs/qwen3", "gradient", embeddings_untied),
    ("logprobs/long-rows", "log-probs", history_dropped),
    ("invariance/small-rows", "gradient", chunks_detached),
    ("invariance/no-checkpointing", "gradient", no_gradient_without_checkpointing),
    ("sampling/small-waves", "sampling", first_prompt_in_every_wave),
    ("sampling/greedy-mistral", "sampling", window_ignored),
    ("sampling/greedy-qwen2", "sampling", window_ignored),
    ("sampling/greedy-gemma2", "sampling", window_ignored),
    ("sampling/greedy-gpt2", "sampling", position_stuck),
    ("sampling/greedy-qwen3", "sampling", position_stuck),
    ("sampling/greedy-granite", "sampling", cache_not_written),
    ("sampling/greedy-lfm2", "sampling", packed_regardless),
]

ON_XLA = [
    ("graphs/one-bucket", "compiles", "NoBuckets"),
    ("graphs/three-buckets", "compiles", "StepCountInAShape"),
    ("graphs/varying-completions", "compiles", "TightestRows"),
    ("graphs/reused-rollouts", "fallbacks", "NansumInTheLog"),
]


def test_every_scenario_has_a_fault():
    assert {fault[0] for fault in IN_THE_REFERENCE + IN_THE_STATIC_TRAINER + ON_XLA} == set(CATALOGUE)


@pytest.mark.parametrize("fault", IN_THE_REFERENCE, ids=lambda fault: fault[0])
def test_a_fault_in_a_fork_of_the_reference(fault, tmp_path, monkeypatch):
    scenario, stage, *change = fault
    result = judge(CATALOGUE[scenario], ReferenceSubject(import_fork(tmp_path, monkeypatch, *change).GRPOTrainer))
    assert (result.status, result.stage) == ("fail", stage), result.message


@pytest.mark.parametrize(("scenario", "stage", "plant"), IN_THE_STATIC_TRAINER)
def test_a_fault_in_the_static_trainer(scenario, stage, plant, monkeypatch):
    monkeypatch.setattr("neuron_impl.probe.compare_packed", lambda *_: 64)  # Or it would catch most of these first.
    plant(monkeypatch)
    result = judge(CATALOGUE[scenario], NeuronSubject("eager"))
    assert (result.status, result.stage) == ("fail", stage), result.message


@pytest.mark.parametrize(("scenario", "stage", "name"), ON_XLA)
def test_a_fault_on_xla(scenario, stage, name):
    result = judge(CATALOGUE[scenario], NeuronSubject("xla"), f"{Path(__file__).with_name('faulty_xla.py')}:{name}")
    assert (result.status, result.stage) == ("fail", stage), result.message
