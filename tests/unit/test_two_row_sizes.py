"""A long run of small batches packs them into rows of two sizes."""

import pytest
import torch
from helpers import ROWS, evidence, neuron_trainer, weights_of
from hypothesis import given
from hypothesis import strategies as st

from neuron_impl.packing.mixed_sizes import plan_mixed
from neuron_impl.packing.pack import build_row
from neuron_impl.packing.planner import RowPlanner


def sizes(prompt, length, batch, steps=100, **options):
    shapes = RowPlanner(length, 8, batch, 8, **options).shapes_for([[1] * prompt], [[2]], steps)
    return [shape.tokens for shape in shapes]


def test_a_second_size_is_taken_only_where_it_saves_work():
    assert sizes(256, 1024, 8) == [1792, 1280]
    for others in (
        sizes(256, 1024, 8, steps=9),
        sizes(256, 1024, 64),  # The last row's room is a small part of many rows.
        sizes(256, 32, 8),  # Shorter rows would each repeat the prompt.
        sizes(256, 1024, 8, row_buckets=[2048]),
        sizes(256, 1024, 8, max_row_tokens=1536),
    ):
        assert len(others) == 1


@given(
    st.lists(
        st.tuples(st.integers(1, 28), st.booleans(), st.lists(st.integers(1, 256), min_size=1)), min_size=1, max_size=3
    ),
    st.integers(0, 4),
)
def test_every_completion_lands_once_in_a_row_that_holds_it(groups, shared):
    samples = [
        ([9] * shared + [n] * width, [7] * each, flat)
        for n, (width, flat, lengths) in enumerate(groups)
        for each in lengths
    ]
    prompts, completions, flat = zip(*samples, strict=True)
    shapes = RowPlanner(256, 8, 8, 8).shapes_for([[1] * 32], completions, 100)
    rows = plan_mixed([prompt[shared:] for prompt in prompts], completions, flat, shapes, shared)
    assert sorted(index for row in rows for index in row.plan.completions) == list(range(len(samples)))
    for shape, plan in rows:
        assert len(build_row(plan, prompts, completions, shape, shared=shared).ids_N) == shape.tokens
        assert shape in shapes and plan.targets <= shape.targets


def growing(prompts, seeds):
    """Whatever the weights. The first rollout fits the smaller row."""
    growing.calls += 1
    return [[10 + n] * (1 + (growing.calls - 1) * (n + 3) % 19) + [2] for n in range(len(seeds))]


@pytest.mark.parametrize("options", [{"backend": "xla"}, evidence({"backend": "compile", "compiler": "aot_eager"})])
def test_both_sizes_compile_in_step_1_and_the_run_is_that_of_eager_mode_and_resumes_exactly(options, tmp_path):
    def trained(options, resume_at=0):
        growing.calls = resume_at
        trainer = neuron_trainer(
            common | options,
            lambda completion_ids, **_: [each[0] % 3 for each in completion_ids],
            ROWS[:2],
            sampler=growing,
        )
        compiled_at, trainer.backend.on_compile = [], lambda *_: compiled_at.append(trainer.state.global_step)
        trainer.train(str(tmp_path / f"checkpoint-{resume_at}") if resume_at else None)
        return trainer, set(compiled_at)

    common = {"max_steps": 10, "max_completion_length": 20, "beta": 0.1, "optim": "sgd", "verify_model": False}
    common |= {"num_generations": 4, "per_device_train_batch_size": 8, "prompt_buckets": [16]}
    saving = options | {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 5}
    (static, compiled_at), (eager, _) = trained(saving), trained({})
    assert (len(static.updater.trained_shapes), compiled_at) == (2, {0})
    torch.testing.assert_close(weights_of(static.model), weights_of(eager.model))
    for name in ("loss", "kl", "entropy", "grad_norm"):
        assert static.last_update.metrics[name] == pytest.approx(eager.last_update.metrics[name], rel=1e-3, abs=1e-6)
    assert torch.equal(weights_of(trained(saving, resume_at=5)[0].model), weights_of(static.model))
