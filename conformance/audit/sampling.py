"""Whether the samples came from the current policy, with the declared temperature and filters.

Each other way to sample is tried as a likelihood ratio against the declared one. If that is the truth, the ratio ever
passes 1/p with a chance of at most p (Ville's inequality), so the evidence is summed over all steps.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..api.results import Finding
from ..compare.inputs import FALSE_ALARM_RATE
from ..fixtures.observation import Sequences
from ..oracle import load as oracle
from ..trace.format import Draw
from .ledger import differs, unchecked
from .scoring import Precision, Scorer, chunks_of

TEMPERATURE_FACTORS, PENALTIES = (0.7, 0.88, 1.14, 1.43), (1.03, 1.1, 1.3)
TOP_KS, TOP_PS, MIN_PS = (1, 20, 50), (0.8, 0.95), (0.05,)
LIKELIEST = 256  # Tokens that are sorted, for a filter that the run should not have
THRESHOLD = math.log(20 / FALSE_ALARM_RATE)  # There are fewer ways than 20.
GAPS_ALLOWED = 6  # Another engine rounds in more places than autocast does.
EARLIER = {"start": "the weights before training", "previous": "the weights of the step before"}
STALE = "The sampler's weights are stale: they are not synced, or not all of them."
NEUTRAL = {"do_sample": True, "typical_p": 1.0, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}


def setting_findings(draw: Draw, config: Any) -> Iterator[Finding]:
    declared = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    for name, right in (NEUTRAL | declared | {"max_new_tokens": config.max_completion_length}).items():
        if name in draw.settings and (draw.settings[name] or 0) != (right or 0):
            message = f"The sampler had {name}={draw.settings[name]!r}, and the options make it {right!r}."
            cause = "What the trainer leaves unset, `generate` takes from the checkpoint's generation config."
            yield differs("sampling", message, cause)


def row_of(trajectory: Any) -> Sequences:
    return tuple(trajectory.prompt_ids), tuple(trajectory.completion_ids)


def has_filters(config: Any) -> bool:
    return bool(config.top_k or config.top_p < 1 or config.min_p)


def filtered(logits_TV: Tensor, config: Any) -> Tensor:
    """The log-probs that the declared sampler draws from."""
    if not has_filters(config):
        return (logits_TV / config.temperature).log_softmax(dim=-1)
    arguments = config.temperature, config.top_k, config.top_p, config.min_p
    return oracle.module("sampling").next_token_probs(logits_TV, *arguments).log()


def at(values_TV: Tensor, tokens_T: Tensor) -> Tensor:
    return values_TV.gather(-1, tokens_T[:, None])[:, 0]


@dataclass
class Samples:
    # The log of the ratio for each other way
    evidence: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    distance: float = 0.0  # The evidence that sampling from the weights before training would be expected to give
    tokens: int = 0

    def findings(self, trajectories: list[Any], scorer: Scorer, config: Any, tokenizer: Any) -> Iterator[Finding]:
        rows = Counter(map(row_of, trajectories))
        is_served = any(each.sampler_log_probs for each in trajectories)
        precision: Precision = "bf16" if is_served else "rounded"
        version = "sampler" if "sampler" in scorer.versions else "current"
        own = {}
        for row, copies in rows.items():
            rounded_T = scorer.scores(row, precision, version).log_probs_T
            logits_TV = scorer.logits(row, "exact", version).float()
            gap = (rounded_T - scorer.scores(row, "exact", version).log_probs_T).abs().max().item()
            own[row] = self.weigh(logits_TV, row, copies, config)
            yield from outside_the_filters(logits_TV, row, own[row], GAPS_ALLOWED * gap + 1e-3, config, tokenizer)
            if copies > 1 and own[row].nan_to_num(neginf=0).sum() < -THRESHOLD - 2 * math.log(len(trajectories)):
                message = f"{copies} completions are the same, which chance would not make them."
                yield differs(
                    "sampling", message, "They are drawn with one seed.", found=f"{tokenizer.decode(row[1])!r:.300}"
                )
        if is_served:
            yield from served_findings(trajectories, scorer, config, version)
        elif "start" in scorer.versions:
            for row, copies in rows.items():
                self.weigh_stale(scorer.logits(row, "exact", "start").float(), row, own[row], copies, config)
        way, evidence = max(self.evidence.items(), key=lambda pair: pair[1])
        message = f"The {self.tokens:,} tokens so far are e^{evidence:.0f} times as likely with {way}."
        cause = (
            STALE if way == EARLIER["start"] else "The sampler does not use the declared settings, or not this model."
        )
        yield Finding("sampling", max(evidence, 0), THRESHOLD, message, cause=cause)

    def weigh(self, logits_TV: Tensor, row: Sequences, copies: int, config: Any) -> Tensor:
        """Gives each token's log-prob under the declared sampler."""
        device, found = logits_TV.device, []
        first_seen_V = torch.full(logits_TV.shape[-1:], len(logits_TV))
        for position, token in reversed(list(enumerate(row[0] + row[1], 1 - len(row[0])))):
            first_seen_V[token] = position
        chunks = chunks_of(logits_TV, torch.tensor(row[1], device=device), torch.arange(len(logits_TV), device=device))
        for chunk_TV, tokens_T, positions_T in chunks:
            declared_TV = filtered(chunk_TV, config)
            found.append(declared_T := at(declared_TV, tokens_T))
            is_seen_TV = first_seen_V.to(device) <= positions_T[:, None]
            for way, other_T in other_ways(chunk_TV, declared_TV, tokens_T, is_seen_TV, config):
                self.evidence[way] += copies * (other_T - declared_T)[declared_T.isfinite()].sum().item()
        self.tokens += copies * len(logits_TV)
        return torch.cat(found)

    def weigh_stale(self, logits_TV: Tensor, row: Sequences, own_T: Tensor, copies: int, config: Any) -> None:
        chunks = chunks_of(logits_TV, torch.tensor(row[1], device=logits_TV.device))
        stale_T = torch.cat([at(filtered(chunk_TV, config), tokens_T) for chunk_TV, tokens_T in chunks])
        ratios_T = (stale_T - own_T)[own_T.isfinite()]
        self.evidence[EARLIER["start"]] += copies * ratios_T.sum().item()
        self.distance += copies * ratios_T.clamp(-5, 5).square().sum().item() / 2

    def last_findings(self, is_served: bool) -> Iterator[Finding]:
        if self.tokens and not is_served and self.distance < 2 * THRESHOLD:
            reason = "The weights have moved too little for a stale sampler to show. Record later steps for that."
            yield unchecked("sampling", reason)


def other_ways(
    logits_TV: Tensor, declared_TV: Tensor, tokens_T: Tensor, is_seen_TV: Tensor, config: Any
) -> Iterator[tuple[str, Tensor]]:
    """The log-prob of each token under each, among the tokens that the declared filters keep."""
    dropped_TV = declared_TV.isinf() if has_filters(config) else None

    def among_the_kept(values_TV: Tensor) -> Tensor:
        values_TV = values_TV if dropped_TV is None else values_TV.masked_fill(dropped_TV, -math.inf)
        return at(values_TV, tokens_T) - values_TV.logsumexp(dim=-1)

    for factor in TEMPERATURE_FACTORS:
        temperature = config.temperature * factor
        yield f"a temperature near {temperature:.2g}", among_the_kept(logits_TV / temperature)
    for penalty in PENALTIES:
        penalised_TV = torch.where(is_seen_TV, torch.minimum(logits_TV * penalty, logits_TV / penalty), logits_TV)
        yield f"a repetition penalty near {penalty}", among_the_kept(penalised_TV / config.temperature)
    if has_filters(config):
        return
    own_T, top_TK = at(declared_TV, tokens_T), declared_TV.topk(min(LIKELIEST, declared_TV.shape[-1])).values
    probs_TK = top_TK.exp()
    kept = {
        f"top_k near {k}": torch.arange(top_TK.shape[-1], device=top_TK.device).expand_as(top_TK) < k for k in TOP_KS
    }
    kept |= {f"top_p near {p}": probs_TK.cumsum(dim=-1) - probs_TK < p for p in TOP_PS}
    kept |= {f"min_p near {p}": probs_TK >= p * probs_TK[:, :1] for p in MIN_PS}
    for way, kept_TK in kept.items():
        inside_T = own_T >= top_TK.masked_fill(~kept_TK, math.inf).amin(dim=-1)
        cut_T = torch.where(inside_T, own_T - (probs_TK * kept_TK).sum(dim=-1).log(), -math.inf)
        yield way, torch.where(kept_TK[:, -1], own_T, cut_T)  # Where it keeps more than were sorted, it counts as off.


def outside_the_filters(
    logits_TV: Tensor, row: Sequences, own_T: Tensor, margin: float, config: Any, tokenizer: Any
) -> Iterator[Finding]:
    """A token that they drop even when its logit is raised by all that rounding could do."""
    for position in own_T.isinf().nonzero()[:, 0].tolist():
        token, raised_1V = row[1][position], logits_TV[position : position + 1].clone()
        raised_1V[0, token] += 2 * margin * config.temperature
        arguments = config.temperature, config.top_k, min(config.top_p + margin / 4, 1), config.min_p
        if not oracle.module("sampling").next_token_probs(raised_1V, *arguments)[0, token]:
            rank = int((logits_TV[position] > logits_TV[position, token]).sum()) + 1
            message = f"The token {tokenizer.decode([token])!r} was sampled at rank {rank}, which the filters drop."
            cause = "top_k, top_p or min_p does not reach the sampler, or it has other weights."
            yield differs("sampling", message, cause, found=repr(tokenizer.decode(row[1][: position + 1])[-160:]))


def kept_log_mass(scorer: Scorer, row: Sequences, precision: Precision, version: str, config: Any) -> Tensor:
    chunks = chunks_of(scorer.logits(row, precision, version).float())
    return torch.cat([oracle.module("sampling").kept_log_mass(chunk_TV, config) for (chunk_TV,) in chunks]).cpu()


def served_findings(trajectories: list[Any], scorer: Scorer, config: Any, version: str) -> Iterator[Finding]:
    """A server gives its own log-probs, which show far smaller changes than its tokens do."""
    served_N = torch.tensor([value for each in trajectories for value in each.sampler_log_probs], dtype=torch.float64)

    def log_probs(precision: Precision, version: str) -> Tensor:
        rows = list(map(row_of, trajectories))
        masses = [kept_log_mass(scorer, row, precision, version, config) if has_filters(config) else 0 for row in rows]
        found = [
            scorer.scores(row, precision, version).log_probs_T - mass for row, mass in zip(rows, masses, strict=True)
        ]
        return torch.cat(found).double()

    def apart(one_N: Tensor, other_N: Tensor) -> float:
        return (one_N - other_N).abs().nanmean().item()

    exact_N = log_probs("exact", version)
    error, gap = apart(served_N, exact_N), apart(log_probs("bf16", version), exact_N)
    message = f"The sampler's own log-probs are {error:.2g} from the policy's, on average."
    moved = 0.0
    for earlier, way in EARLIER.items():
        if earlier in scorer.versions:
            earlier_N = log_probs("exact", earlier)
            moved = max(moved, distance := apart(earlier_N, exact_N))
            if (nearer := apart(served_N, earlier_N)) < error / 2 and distance > 1e-5:
                yield Finding(
                    "sampling", error, 2 * nearer, f"{message} They are {nearer:.2g} from {way}.", cause=STALE
                )
    if "start" in scorer.versions and moved < 2 * error:
        yield unchecked("sampling", "The weights have moved by less than the sampler's rounding, so it may be stale.")
    cause = "The sampler has other weights, another temperature, or log-probs from before its filters."
    yield Finding("sampling", error, GAPS_ALLOWED * gap, message, cause=cause)
