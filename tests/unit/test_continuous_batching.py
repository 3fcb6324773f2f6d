"""A slot whose completion has ended takes the next one, and no token depends on how the slots were shared out."""

import pytest
from helpers import evidence, neuron_trainer
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.speed.works import WORKS
from conformance.fixtures.models import build_model
from neuron_impl.model.policy import Policy
from neuron_impl.sampling.cache_sizes import pool_shape
from neuron_impl.sampling.request import Request
from neuron_impl.sampling.scheduler import LocalSampler
from scenarios.kinds import Model
from scenarios.runs import FAMILIES
from scenarios.vocabulary import EOS, ORDINARY

GROUP, PROMPTS, LENGTH = 4, 6, 24
SHARED = list(ORDINARY[20:26])
PROMPT_IDS = [SHARED + list(ORDINARY[n : 2 * n + 1]) for n in range(PROMPTS) for _ in range(GROUP)]


def sampler_of(options, family="llama"):
    sizes = {"per_device_train_batch_size": GROUP * PROMPTS, "max_completion_length": LENGTH, "verify_model": False}
    sampler = neuron_trainer(sizes | options, model=build_model(FAMILIES.get(family, Model()))).generator.sampler
    sampler.stop_ids = {EOS, *ORDINARY[:6]}
    return sampler


def with_room_for(sampler, tokens):
    sampler.config.max_cache_bytes = tokens * sampler.facts.bytes_per_token
    return sampler


def sampled(sampler):
    """Each up to its stop token."""
    found = sampler(PROMPT_IDS, list(range(len(PROMPT_IDS))))
    ends = [next((n for n, token in enumerate(each, 1) if token in sampler.stop_ids), LENGTH) for each in found]
    return [each[:end] for each, end in zip(found, ends, strict=True)]


@pytest.mark.parametrize(
    ("backend", "family", "options"),
    [
        ("eager", "llama", {}),
        ("eager", "gemma2", {"repetition_penalty": 1.5}),
        ("eager", "lfm2", {"sampling_chunk_tokens": 3}),
        ("xla", "mistral", {"repetition_penalty": 1.5}),
        evidence("xla", "lfm2", {}),
        evidence("compile", "gpt2", {"compiler": "aot_eager"}),
    ],
)
def test_a_seed_gives_the_same_tokens_with_any_number_of_slots(backend, family, options, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LocalSampler, "pool_for", lambda *_: None)
        in_one_wave = sampled(sampler_of(options | {"compiler": "inductor"}, family))
    assert len(set(map(len, in_one_wave))) > 5
    sampler, slots = sampler_of(options | {"backend": backend}, family), set()
    for tokens in (1, 400, 700, 10_000) if backend == "eager" else (600,):
        slots.add(with_room_for(sampler, tokens).pool_for(len(PROMPT_IDS[-1])).slots)
        assert sampled(sampler) == in_one_wave
    assert min(slots) < GROUP * PROMPTS and len(slots) == (4 if backend == "eager" else 1)


def test_few_slots_idle_while_completions_wait(monkeypatch):
    """With the lengths of the benchmark's `rlvr`, counted at the model's input."""
    lengths, decoded, add = WORKS["rlvr"].lengths() * 3, [], Request.add
    options = {"per_device_train_batch_size": len(lengths), "num_generations": 8, "max_completion_length": 256}
    trainer = neuron_trainer(
        options | {"verify_model": False},
        rows=[{"prompt": "w10"}] * 12,
        model=build_model(Model().but(max_position_embeddings=512)),
    )
    sampler = with_room_for(trainer.generator.sampler, 6000)
    begun, useful = set(), []

    def ends_on_time(request, index, new):
        begun.add(index)
        useful.append((len(decoded), min(len(new), lengths[index] - len(request.tokens[index]))))
        add(request, index, new)
        return len(request.tokens[index]) >= lengths[index]

    def note(_, inputs):
        if inputs[0].shape[1] == 1:
            decoded.append((len(inputs[0]), len(begun)))

    monkeypatch.setattr(Request, "add", ends_on_time)
    trainer.model.get_input_embeddings().register_forward_pre_hook(note)
    sampler([list(ORDINARY[n : n + 9]) for n in range(12) for _ in range(8)], list(range(len(lengths))))
    while_waiting = [slots for slots, count in decoded if count < len(lengths)]
    used = sum(tokens for step, tokens in useful if step <= len(while_waiting))
    assert while_waiting[0] <= len(lengths) / 4
    assert 1 - used / sum(while_waiting) <= 0.15


def test_a_prefix_that_all_prompts_share_is_computed_once(monkeypatch):
    sampler, fed, hidden = sampler_of({}), [], Policy.hidden
    monkeypatch.setattr(Policy, "hidden", lambda self, ids, *rest: fed.append(ids) or hidden(self, ids, *rest))
    sampled(sampler)
    assert fed[0].numel() == len(SHARED) + sum(len(prompt) - len(SHARED) - 1 for prompt in PROMPT_IDS[::GROUP])
    assert {ids.shape[1] for ids in fed[1:]} == {1}


def test_a_request_for_fewer_prompts_than_the_cache_holds_computes_no_more(monkeypatch):
    sampler, fed, hidden = sampler_of({}), [], Policy.hidden
    monkeypatch.setattr(Policy, "hidden", lambda self, ids, *rest: fed.append(ids) or hidden(self, ids, *rest))
    sampler(PROMPT_IDS[-GROUP:], list(range(GROUP)))
    assert fed[0].numel() == len(PROMPT_IDS[-1]) - 1


def test_slots_that_nothing_waits_for_are_dropped(monkeypatch):
    sampler, slots, hidden = sampler_of({"sampling_chunk_tokens": 2}), [], Policy.hidden
    monkeypatch.setattr(Policy, "hidden", lambda self, ids, *rest: slots.append(len(ids)) or hidden(self, ids, *rest))
    assert sum(map(len, sampled(sampler))) > 0.7 * sum(slots[1:])


@given(*(st.integers(1, most) for most in (40, 16, 512, 512, 100_000)))
def test_the_slots_and_their_prompts_fit_the_cache(prompts, group, width, length, budget):
    held, slots = pool_shape(prompts, group, width, length, budget)
    assert 1 <= held <= prompts and 1 <= slots <= held * group
    assert held * width + slots * length <= budget or (held, slots) == (1, 1)
    assert (slots == prompts * group) or prompts * (width + group * length) > budget
