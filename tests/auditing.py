"""Recording small runs, and auditing them."""

from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest.mock import patch

import trl
from datasets import Dataset
from helpers import ROWS, SMALL, neuron_trainer, reference_trainer, varied

import conformance
import reference
from conformance.audit.judge import Judge, Sources
from conformance.audit.report import Audit
from conformance.fixtures.models import build_model, build_tokenizer
from conformance.fixtures.runs import observe
from conformance.trace.folder import Trace
from neuron_impl import NeuronGRPOTrainer
from scenarios.generated.cases import parsed
from scenarios.generated.runs import run_of
from scenarios.kinds import Model


def trl_trainer(options=None, reward=varied, rows=ROWS, model=None, cls=trl.GRPOTrainer, **arguments):
    quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "report_to": "none"}
    config = trl.GRPOConfig(**SMALL | quiet | {"logging_steps": 1} | (options or {}))
    arguments.setdefault("processing_class", build_tokenizer())
    return cls(model or build_model(Model()), reward, config, Dataset.from_list(rows), **arguments)


TRAINERS = {"trl": trl_trainer, "neuron": neuron_trainer, "reference": reference_trainer}


def audit_of(folder, **sources):
    judge = Judge(Trace.open(folder), Sources(device="cpu", **sources))
    judge.run()
    return Audit.of(judge)


def audited(trainer, folder, steps=range(1, 5), **options):
    conformance.record(trainer, folder, steps, **options)
    trainer.train()
    return audit_of(folder)


def stage(audit, name):
    return next(each for each in audit.stages if each.stage == name)


def assert_right(audit, *stages):
    """A verdict of right, for which the gradient, the update and these stages were compared."""
    assert audit.status == 0, (audit.verdict, audit.first_difference)
    for name in ("gradient", "update", *stages):
        assert stage(audit, name).status.startswith("right"), stage(audit, name)


def assert_wrong(audit, name, words=""):
    first = audit.first_difference
    assert (audit.status, first and first.stage) == (1, name), (audit.verdict, first)
    assert words in f"{first.message} {first.cause} {first.found} {first.expected}"


@contextmanager
def recording(folder, **options):
    """Of every trainer that trains meanwhile."""

    def recorded(train):
        @wraps(train)
        def call(trainer, *args, **kwargs):
            conformance.record(trainer, folder, range(1, 9), **options)
            return train(trainer, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for each in (trl.GRPOTrainer, trl.RLOOTrainer, NeuronGRPOTrainer, reference.GRPOTrainer):
            stack.enter_context(patch.object(each, "train", recorded(each.train)))
        yield


def audit_of_a_case(subject, case, folder):
    """Unless the case names a sampler, its completions are played back, and so are not the policy's."""
    with recording(folder, copy_base="adapter=merged" in case, try_answers=False):
        observe(subject, run_of(parsed(case)))
    return audit_of(folder)
