"""The static-shape trainer and real TRL against the reference, on random mixes of options and shapes."""

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from conformance.compare.controls import is_near_threshold
from conformance.compare.stages import comparison_for
from conformance.fixtures.runs import observe
from conformance.subjects.declarations import declaration_of
from conformance.subjects.neuron import NeuronSubject
from conformance.subjects.trl.trainer import TrlSubject
from reference.losses import LOSS_TYPES
from scenarios.kinds import Model, Parity
from scenarios.recordings import Recording
from scenarios.runs import BASE, RLOO


def choice(*values):
    return st.sampled_from(values)


SHARED = {
    "temperature": choice(0.8, 2.5),
    "epsilon": choice(0.05, 0.5),
    "epsilon_high": choice(0.1, 1.3),
    "beta": choice(0.02, 0.3),
    "mask_truncated_completions": st.just(True),
    "max_grad_norm": st.just(0.5),
    "reward_weights": choice([0.3, 2.0], [-1.0, 0.5]),
}
OF_GRPO = {
    "importance_sampling_level": st.just("sequence"),
    "delta": choice(1.1, 2.0),
    "use_bias_correction_kl": st.just(False),
    "scale_rewards": choice("batch", "none"),
    "multi_objective_aggregation": st.just("normalize_then_sum"),
    "top_entropy_quantile": choice(0.31, 0.83),
    "entropy_coef": choice(0.2, -0.1),
    "use_adaptive_entropy": st.just(True),
    "entropy_target": st.just(9.0),
    "off_policy_mask_threshold": choice(0.01, 0.3),
}
OF_RLOO = {"normalize_advantages": st.just(True), "reward_clip_range": st.just((0.3, 1.7))}


@st.composite
def runs(draw):
    is_rloo = draw(choice(False, False, False, True))
    options = draw(st.fixed_dictionaries({}, optional=SHARED | (OF_RLOO if is_rloo else OF_GRPO)))
    if not is_rloo:
        options["loss_type"] = draw(choice(*LOSS_TYPES))
    group, prompts = draw(st.integers(2, 5)), draw(st.integers(1, 3))
    micro_batches = draw(choice(*(count for count in (1, 2, 3, 4) if group * prompts % count == 0)))
    lora = draw(st.booleans())
    if options.get("beta") and not lora and draw(st.booleans()):
        options |= {"sync_ref_model": True, "ref_model_sync_steps": 1}
    length = draw(st.integers(1, 12))
    recording = Recording(
        # Enough prompts that no epoch ends, where TRL takes a shorter step
        prompt_words=tuple(draw(st.lists(st.integers(2, 20), min_size=3, max_size=3))) * 9,
        completion_lengths=tuple(draw(st.lists(st.integers(0, length), min_size=3, max_size=7))),
        tools=draw(choice("", "masked")) if not is_rloo else "",
    )
    return (RLOO if is_rloo else BASE).but(
        model=Model(lora=lora),
        recording=recording,
        rewards=(draw(choice("spread", "sometimes", "flat_for_some")), draw(choice("brevity", "seldom"))),
        tuning=draw(choice({}, {"max_row_tokens": 40, "logit_chunk_tokens": 5})),
        num_generations=group,
        per_device_train_batch_size=group * prompts // micro_batches,
        steps_per_generation=micro_batches,
        gradient_accumulation_steps=draw(st.integers(1, 3)),
        num_iterations=draw(st.integers(1, 2)),
        max_completion_length=length,
        max_steps=3,
        learning_rate=0.02,
        **options,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("subject", [NeuronSubject("eager"), TrlSubject()], ids=["eager", "trl"])
@settings(max_examples=settings().max_examples // 3, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(runs())
def test_any_mix_trains_as_the_reference_does(subject, run):
    declaration, found = declaration_of(subject), observe(subject, run)
    comparison = comparison_for(Parity("", "", run, {}, metrics=("grad_norm", "reward")), declaration, found)
    failures = [finding for finding in comparison.findings(found) if finding.excess > 1]
    assume(not failures or not is_near_threshold(run, declaration, comparison, found))
    assert not failures, failures[0]
