"""A run that is meant for the CPU, on a host that has a GPU. That host is emulated: torch is told that it sees one."""

import os

import pytest
import torch
import torch.distributed as dist
from helpers import reference_trainer
from on_ranks import SGD, on_ranks

from conformance.api.settings import environment
from conformance.subjects import load_subject
from neuron_impl.parallel.process_group import Ranks
from neuron_impl.topology import Topology


def emulate_a_gpu():
    torch.cuda.is_available = lambda: True
    torch._C._get_accelerator = lambda *_: torch.device("cuda")  # By which torch chooses a process group's back end


def train_the_reference():
    emulate_a_gpu()
    trainer = reference_trainer(SGD | {"fsdp": True, "per_device_train_batch_size": 4, "max_steps": 1})
    trainer.train()
    return trainer.state.global_step, torch.cuda.is_initialized(), dist.get_backend()


def test_the_reference_trains_over_gloo_and_leaves_the_gpu_alone():
    assert on_ranks(2, train_the_reference) == [(1, False, "gloo")] * 2


def join_static_shape_ranks():
    emulate_a_gpu()
    Ranks(Topology(processes=2), use_cpu=True)
    return dist.get_backend()


def test_the_static_shape_trainers_ranks_need_no_nccl():
    assert on_ranks(2, join_static_shape_ranks) == ["gloo"] * 2


@pytest.mark.parametrize(("subject", "visible"), [("eager", ""), ("examples.adapter:BareLoop", "0")])
def test_only_a_users_subject_may_see_a_gpu(subject, visible):
    with environment({"CUDA_VISIBLE_DEVICES": "0"}):
        load_subject.__wrapped__(subject)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
