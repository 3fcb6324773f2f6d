"""The XLA trainer with a fault planted. These are loaded by name in the process that counts graphs."""

import torch

from conformance.subjects.neuron import NeuronSubject
from neuron_impl import optimizer, sampler, updates
from neuron_impl.sharding.collectives import Collectives
from neuron_impl.sharding.placement import Placement
from neuron_impl.sharding.zero1 import Zero1Optimizer


class Faulty(NeuronSubject):
    def __init__(self):
        super().__init__("xla")

    def train(self, job):
        self.plant(job)
        super().train(job)


class NoBuckets(Faulty):
    def plant(self, job):
        sampler.round_up = lambda length, sizes: length


class TightestRows(Faulty):
    def plant(self, job):
        job.tuning["row_buckets"] = [64, 96, 128, 192]


class StepCountInAShape(Faulty):
    def plant(self, job):
        step = optimizer.StaticOptimizer.step

        def with_history(self, gradients):
            torch.ones(self.steps_taken + 1).to(self.backend.device).cumsum(0).cpu()
            return step(self, gradients)

        optimizer.StaticOptimizer.step = with_history


class NansumInTheLog(Faulty):
    def plant(self, job):
        summary = updates.Updater.summary

        def with_fallback(self, parts, values):
            parts[0].rows[0].ref_log_probs_T.nansum()
            return summary(self, parts, values)

        updates.Updater.summary = with_fallback


class LateSync(Faulty):
    def plant(self, job):
        sync = updates.Updater.sync_reference

        def only_when_due(self, run):
            self.has_mixed = True
            sync(self, run)

        updates.Updater.sync_reference = only_when_due


class PenaltyReadTwice(Faulty):
    def plant(self, job):
        read = updates.Updater.completion_kl
        updates.Updater.completion_kl = lambda self, rows: (read(self, rows) + read(self, rows)) / 2


class AdapterReadByLayer(Faulty):
    def plant(self, job):
        read = Placement.for_saving
        Placement.for_saving = lambda self, tensors: [whole for each in tensors for whole in read(self, [each])]


class MomentsUnsharded(Faulty):
    def plant(self, job):
        optimizer.StaticOptimizer.zero_moments = lambda self: [
            self.backend.upload(torch.zeros(weight.shape)) for weight in self.weights
        ]


class OneSumForEachWeight(Faulty):
    def plant(self, job):
        summed = Collectives.summed
        Collectives.summed = lambda self, tensors: [summed(self, [each])[0] for each in tensors]


class EveryRankUpdatesTheFirstSlice(Faulty):
    def plant(self, job):
        slice_of = Zero1Optimizer.slice_of
        Zero1Optimizer.slice_of = lambda self, whole, rank_1: slice_of(self, whole, rank_1 * 0)
