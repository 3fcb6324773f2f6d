"""The oracle calls no tool. It is given each episode as it must come out, through a `rollout_func`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from statistics import fmean
from typing import Any

from ..api.job import Job
from ..fixtures.episodes import episodes_of


def with_whole_episodes(job: Job, log: Callable[[dict[str, float]], None]) -> Job:
    playback: Any = job.sampler
    groups = {repr(group[0].prompt.prompt): cycle(group) for group in episodes_of(playback.later_turns.run)}

    def rollout_func(prompts: list[Any], _: Any) -> dict[str, Any]:
        episodes = [next(groups[repr(prompt)]) for prompt in prompts]
        playback.played.update(each.prompt.ids for each in episodes)
        calls, failures = fmean(each.calls for each in episodes), fmean(each.failures for each in episodes)
        log({"tools/call_frequency": calls, "tools/failure_frequency": failures / (calls or 1)})
        return {
            "prompt_ids": [list(each.prompt.ids) for each in episodes],
            "completion_ids": [list(each.tokens) for each in episodes],
            "env_mask": [list(each.mask) for each in episodes],
            "total": [each.total for each in episodes],
        }

    def of_the_environment(total: list[int], **_: Any) -> list[float]:
        return [each / 4 for each in total]

    of_the_environment.__name__ = "Tally"
    added = [of_the_environment] if job.environment_factory else []
    return replace(job, rollout_func=rollout_func, reward_funcs=[*job.reward_funcs, *added])
