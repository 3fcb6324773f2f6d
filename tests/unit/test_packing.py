import pytest
import torch
from helpers import ROWS, neuron_trainer, reference_trainer, weights_of
from hypothesis import given
from hypothesis import strategies as st

from conformance.fixtures.models import build_tokenizer
from neuron_impl.kernels.attention import AttentionRule
from neuron_impl.model.attention import PackedLayout
from neuron_impl.packing.buckets import RowShape, round_up
from neuron_impl.packing.pack import build_row, plan_by_size, plan_fewest_rows, plan_rows
from neuron_impl.packing.planner import RowPlanner


def rollouts(longest_prompt, longest_completion):
    group = st.tuples(
        st.integers(1, longest_prompt), st.lists(st.integers(1, longest_completion), min_size=1, max_size=6)
    )

    def spell(groups):
        pairs = [([index] * width, [7] * length) for index, (width, lengths) in enumerate(groups) for length in lengths]
        return [list(column) for column in zip(*pairs, strict=True)]

    return st.lists(group, min_size=1, max_size=5).map(spell)


def test_the_ladder():
    assert sorted({round_up(length) for length in range(1, 400)}) == [16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
    assert all(length <= round_up(length) < 1.5 * length for length in range(22, 5000))


@given(
    st.lists(rollouts(900, 300), min_size=1, max_size=3),
    st.sampled_from(
        [{}, {"max_row_tokens": 1200}, {"max_row_tokens": 2000}, {"row_buckets": [100, 1280]}, {"one_per_row": True}]
    ),
    st.integers(1, 16),
)
def test_every_completion_lands_once_in_a_row_that_holds_it(batches, options, micro_batch_size):
    planner = RowPlanner(300, micro_batch_size, 2 * micro_batch_size, 4, **options)
    for prompts, completions in batches:
        shape = planner.shape_for(prompts, completions)
        plans = plan_rows(prompts, completions, shape, planner.one_per_row)
        assert [index for plan in plans for index in plan.completions] == list(range(len(prompts)))
        plans += plan_by_size(prompts, completions, shape)
        assert sorted(index for plan in plans for index in plan.completions) == sorted(2 * list(range(len(prompts))))
        assert all(prompts[index] == prompts[run[0]] for plan in plans for run in plan.runs for index in run)
        assert shape.tokens <= options.get("max_row_tokens", shape.tokens)
        for plan in plans:
            row = build_row(plan, prompts, completions, shape)
            assert (len(row.ids_N), len(row.logit_indices_T)) == (shape.tokens, shape.targets)


@given(st.lists(rollouts(16, 300), min_size=2, max_size=4))
def test_the_shape_does_not_depend_on_the_completions(batches):
    assert len({RowPlanner(300, 8, 16, 4).shape_for(*batch) for batch in batches}) == 1


def test_a_long_prompt_is_computed_once_for_its_group():
    batch = [[1] * 1000] * 8, [[2] * 32] * 8
    shape = RowPlanner(32, 8, 8, 8).shape_for(*batch)
    plans = plan_rows(*batch, shape)
    assert (shape.tokens, shape.targets, len(plans)) == (1280, 256, 1)


def test_completions_change_their_order_only_to_save_a_row():
    def rows(*lengths):
        plans = plan_fewest_rows([[1]] * len(lengths), [[2] * length for length in lengths], RowShape(10, 10, 10, 0))
        return [plan.completions for plan in plans]

    assert rows(6, 6, 4, 4) == [[0, 2], [1, 3]]
    assert rows(4, 6, 4, 6) == [[0, 1], [2, 3]]


def test_a_rollout_that_is_packed_out_of_order_trains_and_resumes_as_the_reference_does(tmp_path):
    def sampler(prompts, seeds):
        return [[10 + index] * length + [stop] for index, length in enumerate((13, 14, 12, 2, 1, 3, 11, 4))]

    stop, options = build_tokenizer().eos_token_id, {"max_completion_length": 16, "num_iterations": 2, "beta": 0.1}
    options |= {"num_generations": 8, "shuffle_dataset": False}
    static = options | {"row_buckets": [20], "output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1}
    reference = reference_trainer(options, rows=ROWS[:1], sampler=sampler)
    unbroken, resumed = (neuron_trainer(static, rows=ROWS[:1], sampler=sampler) for _ in range(2))
    reference.train()
    unbroken.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    indices = [index for row in unbroken.run.batches[0].rows for index in row.indices]
    assert indices != sorted(indices)
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
    assert [sample.completion_ids for sample in unbroken.last_update.samples] == sampler(None, None)
    for name in ("loss", "kl", "entropy", "grad_norm"):
        assert unbroken.last_update.metrics[name] == pytest.approx(reference.state.log_history[-1][name], rel=1e-3)


@given(rollouts(12, 9), st.sampled_from([2, 4, 8]), st.sampled_from([0, 11 + 9]))
def test_attention_in_blocks_equals_attention_over_the_row(rollout, block, history):
    rule = AttentionRule(lambda batch, head, query, key: (key <= query) & (key > query - 7), 0.5, None, None)
    dense, in_blocks = RowShape(64, 64, 64, 0), RowShape(64, 64, block, history)
    generator = torch.Generator().manual_seed(0)
    states = [torch.randn(1, heads, 64, 3, generator=generator) for heads in (4, 2, 2)]
    for plan in plan_rows(*rollout, dense):
        outputs = [PackedLayout(build_row(plan, *rollout, shape)).attend(rule, *states) for shape in (dense, in_blocks)]
        torch.testing.assert_close(*(output[:, :, : plan.tokens] for output in outputs))
