"""From the rounds that were measured to figures, a table and a chart."""

import math
from pathlib import Path
from statistics import median
from typing import Any

from .processes import Round
from .works import GROUP, Plan

BASELINE = "trl"
PEERS = (BASELINE, "trl-compact", "trl-static", "trl-batching", "unsloth")


def check_same_work(name: str, plan: Plan, rounds: dict[str, list[Round]]) -> None:
    planned = sum(len(turn) for turns in plan.turns for turn in turns)  # As in TRL's count, without answers of tools
    for side, taken in rounds.items():
        for each, prompt_lengths in zip(taken[::-1], plan.prompt_lengths[::-1], strict=False):
            tokens = planned + GROUP * sum(prompt_lengths)
            if each.sampled_lengths != plan.completion_lengths or each.trained_tokens != tokens:
                raise SystemExit(
                    f"{name}: {side} sampled {sum(each.sampled_lengths)} tokens and counted {each.trained_tokens} with "
                    f"the prompts, not {sum(plan.completion_lengths)} and {tokens}."
                )


def spread(values: list[float]) -> dict[str, float]:
    return {"median": median(values), "least": min(values), "most": max(values)}


def figures(rounds: dict[str, list[Round]], least_seconds: float, timed: int) -> dict[str, dict[str, Any]]:
    """The last rounds are `timed`. One before those is the warm-up, from the building of the trainer on."""
    found: dict[str, dict[str, Any]] = {}
    for side, taken in rounds.items():
        first, warm = taken[0], taken[-timed:]
        found[side] = {
            "step": spread([each.seconds for each in warm]),
            "sampling": spread([each.sampling_seconds for each in warm]),
            "update": spread([each.seconds - each.sampling_seconds for each in warm]),
            "first_step": first.seconds,
            "peak_bytes": warm[-1].peak_bytes,
            "compiles": first.compiles,
            "later_compiles": warm[-1].compiles - first.compiles,
            "share_of_matmul_rate": least_seconds / median(each.seconds for each in warm),
        }
    for result in found.values() if BASELINE in found else ():
        theirs = found[BASELINE]
        gain, debt = theirs["step"]["median"] - result["step"]["median"], result["first_step"] - theirs["first_step"]
        result["speedup"], result["memory_share"] = (
            theirs["step"]["median"] / result["step"]["median"],
            result["peak_bytes"] / theirs["peak_bytes"],
        )
        result["ahead_from_step"] = 1 + max(math.ceil(debt / gain), 0) if gain > 0 else None
    fastest = min((found[side]["step"]["median"] for side in PEERS if side in found), default=None)
    for result in found.values() if fastest else ():
        result["speedup_over_fastest_peer"] = fastest / result["step"]["median"]
    return found


def shown(result: dict[str, Any], name: str, template: str) -> str:
    """A figure against TRL, if that was among the sides."""
    return template.format(result[name]) if name in result else ""


def table(report: dict[str, Any]) -> str:
    lines = [
        "| Work | Side | Step, s | Sampling | Update | Speed-up | Over the fastest peer | First step "
        "| Ahead from step | Peak, GiB | Of TRL's peak | Compiles | Of matmul rate |",
        "|" + " --- |" * 13,
    ]
    for work in report["works"].values():
        for index, (side, result) in enumerate(work["sides"].items()):
            step = result["step"]
            cells = [
                "" if index else f"{work['title']}, at {work['matmul_rate'] / 1e9:,.0f} GFLOP/s",
                side,
                f"{step['median']:.3g} ({step['least']:.3g} to {step['most']:.3g})",
                *(f"{result[phase]['median']:.3g}" for phase in ("sampling", "update")),
                shown(result, "speedup", "{:.1f}x"),
                shown(result, "speedup_over_fastest_peer", "{:.1f}x"),
                f"{result['first_step']:.0f}",
                result.get("ahead_from_step") or "",
                f"{result['peak_bytes'] / 2**30:.1f}",
                shown(result, "memory_share", "{:.2f}"),
                f"{result['compiles']} + {result['later_compiles']}" if result["compiles"] else "",
                f"{result['share_of_matmul_rate']:.0%}",
            ]
            lines.append(f"| {' | '.join(map(str, cells))} |")
        if "vllm_sampling" in work:
            lines.append(f"| | vLLM | | {work['vllm_sampling']['median']:.3g} |" + " |" * 9)
    return "\n".join(lines)


def chart(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    works = list(report["works"].values())
    heights = [len(work["sides"]) + 1 for work in works]
    figure = Figure(figsize=(8, 0.8 + 0.33 * sum(heights)), layout="constrained")
    for axes, work in zip(figure.subplots(len(works), squeeze=False, height_ratios=heights)[:, 0], works, strict=True):
        sides = work["sides"]
        sampling, update = ([result[phase]["median"] for result in sides.values()] for phase in ("sampling", "update"))
        axes.barh(list(sides), sampling, color="#7fb2e5", label="Sampling")
        bars = axes.barh(list(sides), update, left=sampling, color="#1f5fa8", label="Update")
        axes.bar_label(
            bars,
            [f"{result['step']['median']:.3g} s{shown(result, 'speedup', ', {:.1f}x')}" for result in sides.values()],
            padding=4,
        )
        axes.set_title(work["title"], loc="left", fontsize=10)
        axes.set_xlim(0, 1.2 * max(result["step"]["most"] for result in sides.values()))
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"Seconds for a rollout and its updates, on {report['machine']}", fontsize=10)
    figure.savefig(path, dpi=110)
