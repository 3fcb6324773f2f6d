"""Episodes with tools and environments. The catalogue's `episodes/` holds their updates to the oracle's."""

import asyncio
import io
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path

import pytest
import requests
import torch
import trl
from agents import ROWS, agent, as_look, look, model, scripted, tokenizer
from helpers import evidence, neuron_trainer, reference_trainer, weights_of
from served import server
from transformers import RepetitionPenaltyLogitsProcessor

from conformance.fixtures.models import build_model
from grpo_runtime.episodes.template import options_for_tools
from grpo_runtime.episodes.threads import needs_main_thread
from grpo_runtime.episodes.tools import ToolError
from neuron_impl.model.policy import Policy
from scenarios.kinds import Model
from scenarios.runs import SERVED

BOTH = pytest.mark.parametrize("impl", ["eager", "reference"])
CALLS_ONCE = scripted("call a", "b")
ONE_STEP = {"max_steps": 1}


def rewarded(impl, options=None, **arguments):
    """What the reward was given in each step."""
    given = []

    def reward(completion_ids, **others):
        given.append({"completion_ids": completion_ids, **others})
        return [len(ids) % 5 for ids in completion_ids]

    trainer = agent(impl, ONE_STEP | (options or {}), reward, **arguments)
    trainer.train()
    return given, trainer


def answers(given):
    return [[m["content"] for m in messages if m["role"] == "tool"] for messages in given[0]["completions"]]


# Sampling


@pytest.mark.parametrize(
    ("backend", "family", "options"),
    [
        ("eager", "mistral", {"repetition_penalty": 1.3}),
        ("eager", "lfm2", {"max_cache_bytes": 50_000}),
        ("xla", "llama", {}),
        evidence("eager", "mamba", {}),
        evidence("xla", "lfm2", {}),
        evidence("compile", "llama", {"compiler": "aot_eager"}),
    ],
)
def test_each_token_of_each_turn_is_drawn_from_the_models_own_top_k(backend, family, options):
    trainer = agent(
        backend, {"top_k": 8, "max_steps": 1, "temperature": 9.0, "verify_model": False} | options, family=family
    )
    trainer.train()
    penalty, twin = RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0)), model(family).eval()
    later_tokens = 0
    for each in trainer.last_update.samples:
        ids_1L = torch.tensor([each.prompt_ids + each.completion_ids])
        logits_LV = twin(input_ids=ids_1L).logits[0].detach()
        for place, is_sampled in enumerate(each.counted, len(each.prompt_ids)):
            logits_V = penalty(ids_1L[:, :place], logits_LV[place - 1 : place])[0]
            assert not is_sampled or logits_V[ids_1L[0, place]] >= logits_V.topk(8).values[-1] - 1e-4
        later_tokens += sum(each.counted[each.counted.index(False) :]) if False in each.counted else 0
    assert later_tokens > 20


def test_the_model_reads_no_history_again_and_timing_changes_no_token(monkeypatch):
    fed, hidden, delays = [], Policy.hidden, count()

    def episodes(tool):
        trainer = agent("eager", {"max_steps": 1, "verify_model": False}, tools=[tool])
        fed.clear()
        trainer.train()
        return [(each.completion_ids, each.counted) for each in trainer.last_update.samples]

    def noted(self, ids_BL, positions_BL, layout):
        fed.append(type(layout).__name__)
        return hidden(self, ids_BL, positions_BL, layout)

    monkeypatch.setattr(Policy, "hidden", noted)
    quick = episodes(look)
    assert fed.count("PackedPrefillLayout") == 1 and max(counted.count(False) for _, counted in quick) > 16
    assert quick == episodes(as_look(lambda words: (threading.Event().wait(next(delays) % 3 * 0.03), look(words))[1]))


WATCHED = """
import conftest, conformance.trainium as trainium
trainium.enable()
from agents import agent
trainer = agent("xla", {"verify_model": False, "prompt_buckets": [16], "repetition_penalty": 1.1}, family="qwen3_moe")
for trainer.state.max_steps in (1, 3):
    with trainium.watch_xla() as watch:
        trainer.train()
    watch.check(most_compiles=7 * (trainer.state.max_steps == 1))
assert trainer.state.log_history[-2]["aux_loss"] > 1
"""


def test_episodes_on_experts_compile_only_in_the_first_step_and_break_no_rule():
    subprocess.run([sys.executable, "-c", WATCHED], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize("sampler", [None, scripted("call a", "call b", "c")], ids=["cached", "turn by turn"])
def test_a_slow_tool_does_not_hold_up_the_other_episodes(sampler):
    """The first call returns only once some other episode has made a second."""
    calls, released, waited = count(), threading.Event(), []

    class Slow:
        def reset(self, **_):
            self.calls = 0

        @as_look
        def look(self, words):
            self.calls += 1
            if next(calls) == 0:
                waited.append(released.wait(30))
            elif self.calls == 2:
                released.set()
            return "a"

    options = {"max_steps": 1, "per_device_train_batch_size": 16}
    agent("eager", options, tools=None, environment_factory=Slow, sampler=sampler).train()
    assert waited == [True]


@BOTH
def test_episodes_go_on_from_a_checkpoint_as_if_unbroken(impl, tmp_path):
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "max_completion_length": 40}
    (whole := agent(impl, options | {"output_dir": tmp_path / "a"})).train()
    resumed = agent(impl, options | {"output_dir": tmp_path / "b"})
    resumed.train(resume_from_checkpoint=tmp_path / "a/checkpoint-1")
    assert torch.equal(weights_of(whole.model), weights_of(resumed.model))


# Tools


@BOTH
def test_a_tool_that_hangs_ends_the_run_with_its_name_and_a_checkpoint(impl, tmp_path):
    calls, never = count(), threading.Event()
    options = {"tool_timeout": 0.3, "save_strategy": "steps", "output_dir": tmp_path}
    trainer = agent(impl, options, tools=[as_look(lambda words: next(calls) == 8 and never.wait())], sampler=CALLS_ONCE)
    with pytest.raises(ToolError, match=r"'look' has not returned in 0\.3 s") as caught:
        trainer.train()
    never.set()
    assert caught.value.__notes__ == [f"The run is saved in {tmp_path / 'checkpoint-1'}."]


def with_an_alarm(words):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return "a"


def with_a_database():
    connection = sqlite3.connect(":memory:")

    def query(words):
        try:
            return connection.execute("select 'a'").fetchone()[0]
        except sqlite3.Error as error:
            return {"error": str(error)}

    return query


def printed(work):
    with redirect_stdout(io.StringIO()) as output:
        work()
    return output.getvalue()


def slowly_a():
    threading.Event().wait(0.02)
    print("a", end="")


@pytest.mark.parametrize(
    ("make", "hazard"),
    [
        (lambda: with_an_alarm, "signal"),
        (with_a_database, "sqlite3"),
        (lambda: lambda words: printed(slowly_a), "redirect_stdout"),
    ],
)
def test_a_tool_that_needs_the_main_thread_gets_it(make, hazard):
    with pytest.warns(UserWarning, match=f"uses {hazard}, so the tools are called in turn"):
        given, _ = rewarded("eager", tools=[as_look(make())], sampler=CALLS_ONCE)
    assert answers(given) == [["a"]] * 8


@pytest.mark.parametrize(
    ("hidden", "words"),
    [(with_an_alarm, "only works in main thread"), (lambda words: printed(slowly_a), "sys.stdout was changed")],
)
def test_one_whose_code_does_not_show_that_stops_the_run(hidden, words):
    registry, stdout = {"tool": hidden}, sys.stdout
    with pytest.raises(ToolError, match=f"{words}.*parallel_tools=False"):
        rewarded("eager", tools=[as_look(lambda words: registry["tool"](words))], sampler=CALLS_ONCE)
    for thread in threading.enumerate():
        if "(run)" in thread.name:
            thread.join(1)
    assert sys.stdout is stdout


@contextmanager
def time_limit():
    signal.alarm(0)
    yield


class Limited:
    def look(self, words):
        return self._query(words)

    def _query(self, words):
        with time_limit():
            return words


@pytest.mark.parametrize(
    ("tool", "hazard"),
    [
        (Limited().look, "signal"),
        (lambda words: os.chdir(words), "chdir"),
        (lambda words: subprocess.run(["echo", words], capture_output=True).stdout, None),
        (lambda words: requests.get(words, timeout=1).json(), None),
    ],
)
def test_a_tools_calls_are_followed_and_only_what_shares_the_process_counts(tool, hazard):
    assert needs_main_thread(tool) == hazard


def test_tools_take_turns_in_the_main_thread_if_asked_to():
    tool = as_look(lambda words: threading.current_thread().name)
    given, _ = rewarded("eager", {"parallel_tools": False}, tools=[tool], sampler=CALLS_ONCE)
    assert answers(given) == [["MainThread"]] * 8


@BOTH
def test_async_tools_run_together_and_their_errors_reach_the_model(impl):
    barrier = asyncio.Barrier(8)

    async def tool(words):
        raise KeyError(await asyncio.wait_for(barrier.wait(), 30) * 0)

    given, trainer = rewarded(impl, tools=[as_look(tool)], sampler=CALLS_ONCE)
    log = trainer.state.log_history[0]
    assert answers(given) == [["{'error': '0'}"]] * 8
    assert (log["tools/call_frequency"], log["tools/failure_frequency"]) == (1, 1)


@pytest.mark.parametrize(
    ("result", "error", "words"),
    [(lambda words: [{"type": "image"}], ToolError, "only text"), (lambda words: exit(3), SystemExit, "3")],
)
def test_what_no_model_can_be_shown_ends_the_run(result, error, words):
    with pytest.raises(error, match=words):
        agent("eager", tools=[as_look(result)], sampler=CALLS_ONCE).train()


# Environments


class Game:
    made = 0

    def __init__(self):
        Game.made += 1

    def reset(self, **row):
        self.row, self.looks = row, 0
        return "abcdefg"[id(self) // 16 % 7]

    @as_look
    def look(self, words):
        self.looks += 1
        return "a"

    def get_reward(self):
        return self.looks

    @property
    def state(self):
        raise AssertionError("A property is no tool.")


class Quiz:
    def reset(self, **_):
        return "d"

    async def get_reward(self):
        return 7


@BOTH
def test_an_environment_needs_no_dataset_and_no_other_reward_and_is_built_once(impl):
    Game.made = 0
    trainer = agent(impl, {"max_completion_length": 30}, None, None, tools=None, environment_factory=Game)
    trainer.train()
    log = trainer.state.log_history[1]
    assert impl == "reference" or [type(each) for each in trainer.environments] == [Game] * 8
    assert Game.made == 8 and log["rewards/Game/mean"] == log["reward"] == log["tools/call_frequency"] > 0


@BOTH
def test_each_row_has_the_tools_and_the_reward_of_the_environment_that_it_names(impl):
    rows, factories = (
        [{"environment": "game", "level": 3}, {"environment": "quiz", "level": 4}],
        {"game": Game, "quiz": Quiz},
    )
    options = {"shuffle_dataset": False, "reward_weights": [0.0]}
    (given,), trainer = rewarded(
        impl, options, rows=rows, tools=None, environment_factory=factories, sampler=CALLS_ONCE
    )
    assert answers([given]) == [["a"]] * 4 + [["{'error': 'Tool look not found.'}"]] * 4
    assert given["environments"][0].row == {"level": 3} and given["prompts"][7] == [{"role": "user", "content": "d"}]
    assert trainer.state.log_history[0]["reward"] == 4


def test_an_evaluation_runs_episodes_and_leaves_the_training_as_it_was():
    options = {"max_completion_length": 30, "eval_strategy": "steps", "eval_steps": 1}
    (evaluated := agent("eager", options, eval_dataset=ROWS[:3])).train()
    (plain := agent("eager", {"max_completion_length": 30})).train()
    assert evaluated.state.log_history[1]["eval_tools/call_frequency"] > 0
    assert torch.equal(weights_of(evaluated.model), weights_of(plain.model))


def without(name):
    setattr(bare := tokenizer(), name, "{{ messages[0].content }}" if name == "chat_template" else None)
    return {"processing_class": bare}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tools": [lambda words: words]}, "'<lambda>' needs type hints, and a docstring"),
        ({"tools": look}, "tools must be a list of functions"),
        ({"environment_factory": object}, "has no method `reset`"),
        ({"environment_factory": Quiz()}, "must be a class or a function"),
        ({"environment_factory": {"game": Game}}, "environment=None, and environment_factory has \\['game'\\]"),
        ({"rows": [{"prompt": "a"}] * 2}, "Tools need chats"),
        ({"rollout_func": print}, "A rollout_func makes whole episodes itself"),
        (without("chat_template"), "does not write an assistant's tool_calls"),
        (without("response_template"), "has no response_template"),
        ({"environment_factory": Quiz, "options": {"reward_timeout": 5}}, "which have no environments"),
    ],
)
def test_what_cannot_make_an_episode_is_refused_before_training(arguments, words):
    with pytest.raises(ValueError, match=words):
        agent("eager", **arguments)


def test_a_public_template_gets_its_parser_and_its_appending_form_from_trl_and_is_not_replaced():
    qwen = tokenizer()
    qwen.chat_template = template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    qwen.response_template = None
    assert options_for_tools(qwen, {"enable_thinking": False})["chat_template"] != template == qwen.chat_template
    assert "tool_calls" in qwen.response_template["fields"]


# A rollout_func that samples through the trainer


def two_turns(prompts, trainer):
    prompt_ids = [trainer.processing_class.encode(prompt) for prompt in prompts]
    first = trainer.sample_turn(prompt_ids, max_tokens=2)
    second = trainer.sample_turn([[*ids, *turn, 9] for ids, turn in zip(prompt_ids, first, strict=True)], max_tokens=3)
    pairs = list(zip(first, second, strict=True))
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": [[*one, 9, *other] for one, other in pairs],
        "env_mask": [[1] * len(one) + [0] + [1] * len(other) for one, other in pairs],
        "logprobs": [[*one.log_probs, None, *other.log_probs] for one, other in pairs],
    }


@pytest.mark.parametrize("trainer_of", [neuron_trainer, reference_trainer])
def test_a_rollout_func_samples_from_synced_weights_and_its_log_probs_feed_the_correction(trainer_of, tmp_path):
    with server() as served:
        options = served | {"output_dir": tmp_path, "learning_rate": 0.05}
        trainer = trainer_of(options, model=build_model(SERVED), rollout_func=two_turns)
        trainer.train()
    log = trainer.state.log_history[1]
    assert log["sampling/policy_version"] == 1 and 0 < log["sampling/sampling_logp_difference/max"] < 1e-4
    assert log["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("trainer_of", [neuron_trainer, reference_trainer])
def test_a_rollout_func_samples_on_the_device_with_a_seed_for_each_completion(trainer_of):
    def completions():
        seen = []
        reward = lambda completion_ids, **_: seen.extend(completion_ids) or list(range(8))  # noqa: E731
        (trainer := trainer_of(reward=reward, rollout_func=two_turns)).train()
        with pytest.raises(RuntimeError, match="only from inside a rollout_func"):
            trainer.sample_turn([[7]])
        return seen

    first = completions()
    assert first == completions() and len(set(map(tuple, first))) == 16


def test_a_turn_needs_room_only_for_itself_and_no_prompt_bucket():
    def turns_of(positions, options):
        def after_a_long_history(prompts, trainer):
            turns.extend(trainer.sample_turn([[7] * 28] * len(prompts), max_tokens=4))
            return {"prompt_ids": [[7]] * len(prompts), "completion_ids": turns}

        turns, model = [], build_model(Model("gpt2").but(max_position_embeddings=positions))
        options |= {"max_steps": 1, "max_completion_length": 16}
        neuron_trainer(options, model=model, rollout_func=after_a_long_history).train()
        return turns

    assert max(map(len, turns_of(32, {}))) == 4
    assert turns_of(64, {"prompt_buckets": [16]}) == turns_of(64, {})
    with pytest.raises(ValueError, match="has 31 positions"):
        turns_of(31, {})


@BOTH
def test_episodes_from_a_server_have_its_log_probs_on_every_sampled_token(impl, tmp_path):
    with server(model=model(), tokenizer=tokenizer()) as served:
        _, trainer = rewarded(impl, served | {"output_dir": tmp_path, "max_steps": 2, "max_completion_length": 40})
    log = trainer.state.log_history[1]
    assert log["tools/call_frequency"] > 0.3 and 0 < log["sampling/sampling_logp_difference/max"] < 1e-4
