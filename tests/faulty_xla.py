"""The XLA trainer with a fault planted. These are loaded by name in the process that counts graphs."""

from dataclasses import replace

import torch

from conformance.subjects.neuron import NeuronSubject
from neuron_impl.model import policy
from neuron_impl.parallel.collectives import Collectives
from neuron_impl.parallel.layout import Placement
from neuron_impl.parallel.manual_tp_fsdp import ManualPlacement
from neuron_impl.sampling import decode, scheduler
from neuron_impl.trainer.warmup import Warmup
from neuron_impl.training import optimizer, programs
from neuron_impl.training.step import Updater
from neuron_impl.training.zero1 import Zero1Optimizer


class Faulty(NeuronSubject):
    def __init__(self):
        super().__init__("xla")

    def train(self, job):
        job.tuning["verify_model"] = False  # The scenario must find the fault, and not the trainer's probe.
        self.plant(job)
        super().train(job)


class ReadsWhileBuilding(Faulty):
    def plant(self, job):
        pass

    def check(self, trainer):
        for weight in trainer.placement.weights[:2]:
            weight.cpu()


class NoBuckets(Faulty):
    def plant(self, job):
        scheduler.round_up = lambda length, sizes: length


class TightestRows(Faulty):
    def plant(self, job):
        job.tuning["row_buckets"] = [64, 96, 128, 192]


class HidesItsPadding(Faulty):
    def plant(self, job):
        job.tuning["row_buckets"], report = [96], job.report
        job.report = lambda model, log, *rest, **named: report(model, log | {"padding_ratio": 0.0}, *rest, **named)


class StepCountInAShape(Faulty):
    def plant(self, job):
        step = optimizer.StaticOptimizer.step

        def with_history(self, gradients):
            torch.ones(self.steps_taken + 1).to(self.backend.device).cumsum(0).cpu()
            return step(self, gradients)

        optimizer.StaticOptimizer.step = with_history


class NansumInTheLog(Faulty):
    def plant(self, job):
        summary = Updater.summary

        def with_fallback(self, batches, values):
            batches[0].rows[0].ref_log_probs_T.nansum()
            return summary(self, batches, values)

        Updater.summary = with_fallback


class LateSync(Faulty):
    def plant(self, job):
        sync = Updater.sync_reference

        def only_when_due(self, run):
            self.has_mixed = True
            sync(self, run)

        Updater.sync_reference = only_when_due


class PenaltyReadTwice(Faulty):
    def plant(self, job):
        read = Updater.completion_kl
        Updater.completion_kl = lambda self, rows: (read(self, rows) + read(self, rows)) / 2


class AdapterReadByLayer(Faulty):
    def plant(self, job):
        read = Placement.gather_for_saving
        Placement.gather_for_saving = lambda self, tensors: [full for each in tensors for full in read(self, [each])]


class MomentsUnsharded(Faulty):
    def plant(self, job):
        optimizer.StaticOptimizer.zero_moments = lambda self: [
            self.backend.upload(torch.zeros(weight.shape)) for weight in self.weights
        ]


class OneAllReduceForEachWeight(Faulty):
    def plant(self, job):
        all_reduce = Collectives.all_reduce
        Collectives.all_reduce = lambda self, tensors: [all_reduce(self, [each])[0] for each in tensors]


class EveryRankUpdatesTheFirstSlice(Faulty):
    def plant(self, job):
        slice_of = Zero1Optimizer.slice_of
        Zero1Optimizer.slice_of = lambda self, full, rank_1: slice_of(self, full, rank_1 * 0)


class TopKBySorting(Faulty):
    def plant(self, job):
        probs = decode.filtered_probs
        decode.filtered_probs = lambda logits, *rest: probs(logits - logits.topk(1).values, *rest)


class TokensCountedByAScatter(Faulty):
    def plant(self, job):
        values = programs.token_values

        def with_counts(log_probs, entropy, old, ref, inputs, *rest):
            owners = inputs.owners_T.long()
            return values(log_probs, entropy + 0 * owners.scatter_add(0, owners, owners), old, ref, inputs, *rest)

        programs.token_values = with_counts


class FiltersFoundBySorting(Faulty):
    def plant(self, job):
        mass = programs.kept_log_mass
        programs.kept_log_mass = lambda logits, *rest: mass(logits.sort().values, *rest)


class NormBySortedSquares(Faulty):
    def plant(self, job):
        Placement.norm = lambda self, gradients: torch.stack([(g * g).sum() for g in gradients]).sort()[0].sum().sqrt()


class NeedsSixtyFourBits(Faulty):
    """Right on a CPU, where the large number comes back out whole."""

    def plant(self, job):
        hidden = policy.Policy.hidden

        def by_key(self, ids, positions, layout):
            return hidden(self, ids, positions * 2**16 * 2**16 // 2**16 // 2**16, layout)

        policy.Policy.hidden = by_key


class WarmsUpOneBucket(Faulty):
    def plant(self, job):
        compile_training = Warmup.compile_training
        Warmup.compile_training = lambda self, lengths: compile_training(self, lengths[:1])


class WarmsUpWithoutSamplerLogProbs(Faulty):
    def plant(self, job):
        trajectories = Warmup.trajectories
        Warmup.trajectories = lambda *args: [replace(each, sampler_log_probs=None) for each in trajectories(*args)]


class InputGradientNotSummed(Faulty):
    def plant(self, job):
        ManualPlacement.column_parallel = lambda self, layer, style, full: torch.nn.functional.linear(
            full, layer.weight
        )


class MomentsOfTheFirstRankLoaded(Faulty):
    def plant(self, job):
        Zero1Optimizer.from_host = lambda self, full_tensors: self.backend.upload(
            [self.slice_of(full, torch.tensor([0])) for full in full_tensors]
        )
