"""What is asked of `/v1/completions`, and what its replies must hold."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from ..options import Options
from .client import EngineError, RetryableError

Request = dict[str, Any]

# Each is given, since the server fills in what is left out from the model's generation config.
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
# The server's own end of sequence is ignored, so that only the trainer's stop tokens end a completion.
TOKENS_ONLY = {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": 0, "ignore_eos": True}


class Completion(list[int]):
    """Tokens, with the log-probs that they were drawn with: after the temperature and the filters."""

    def __init__(self, tokens: Iterable[int], log_probs: Iterable[float]) -> None:
        super().__init__(tokens)
        self.log_probs = list(log_probs)


def log_probs_of(result: Mapping[str, Any], masks: Sequence[Sequence[int]]) -> list[list[float]]:
    """From a `rollout_func`. Those of a tool's tokens may be anything. Each list is empty if it has given none."""
    given = result.get("logprobs")
    if given is None or not any(each is not None and len(each) for each in given):
        return [[] for _ in masks]
    try:
        pairs = [zip(values, mask, strict=True) for values, mask in zip(given, masks, strict=True)]
        log_probs = [[float(value) if counts else 0.0 for value, counts in each] for each in pairs]
    except (TypeError, ValueError) as error:
        raise ValueError(
            "rollout_func's logprobs must have one number for each completion token, or be None."
        ) from error
    if not all(math.isfinite(value) for values in log_probs for value in values):
        raise ValueError("rollout_func's logprobs must be finite wherever its env_mask is 1.")
    return log_probs


def sampling_requests(
    prompt_ids: list[list[int]], seeds: list[int], config: Options, stop_ids: Collection[int]
) -> list[Request]:
    """One for each group. vLLM counts up from a request's seed, which must stay a signed 64-bit number."""
    options = {"temperature": config.temperature, "top_p": config.top_p, "min_p": config.min_p or 0.0}
    options |= {"top_k": config.top_k or 0, "max_tokens": config.max_completion_length}
    shared = NEUTRAL | TOKENS_ONLY | options | {"stop_token_ids": sorted(stop_ids)}
    groups = [list(group) for _, group in groupby(zip(prompt_ids, seeds, strict=True), key=lambda pair: pair[0])]
    return [shared | {"prompt": group[0][0], "n": len(group), "seed": group[0][1] >> 2} for group in groups]


def probe_request(tokens: list[int]) -> Request:
    return NEUTRAL | TOKENS_ONLY | {"prompt": tokens, "n": 1, "max_tokens": 1, "top_k": 1, "prompt_logprobs": 0}


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise RetryableError(f"The vLLM server's {what} is malformed ({reason}).") from None


def completions_in(reply: Any, request: Request, vocabulary: int) -> list[Completion]:
    with reading("reply"):
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        if [choice["index"] for choice in choices] != list(range(request["n"])):
            raise ValueError(f"it has {len(choices)} completions, where {request['n']} were asked for")
        if reply["model"] != request["model"]:
            raise ValueError(f"it comes from {reply['model']!r:.80}, and not from {request['model']!r}")
        return [completion_of(choice, request, vocabulary) for choice in choices]


def completion_of(choice: Any, request: Request, vocabulary: int) -> Completion:
    tokens, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    if choice["prompt_token_ids"] != request["prompt"]:
        raise ValueError("it continues another prompt")
    if not tokens or not all(type(token) is int and 0 <= token < vocabulary for token in tokens):
        raise ValueError(f"a completion is empty, or has a token that is not one of the model's {vocabulary}")
    if len(log_probs) != len(tokens) or not all(value is not None and math.isfinite(value) for value in log_probs):
        raise ValueError("a completion lacks a finite log-prob for each token")
    stops = [token in request["stop_token_ids"] for token in tokens]
    if any(stops[:-1]) or len(tokens) > request["max_tokens"]:
        raise ValueError("a completion runs past its end")
    has_stopped = stops[-1] or choice.get("stop_reason") in request.get("stop", ())
    if not has_stopped and len(tokens) < request["max_tokens"]:
        if choice["finish_reason"] in ("length", "stop"):
            raise EngineError(
                f"The vLLM server ended a completion after {len(tokens)} of {request['max_tokens']} tokens, with no "
                "stop token of the trainer's. Start it with --generation-config vllm, and a --max-model-len that "
                "holds a prompt and its completion."
            )
        raise ValueError(f"a completion was broken off, for the reason {choice['finish_reason']!r:.40}")
    return Completion(tokens, log_probs)


def probed(reply: Any, tokens: list[int]) -> tuple[list[float], bool]:
    """The log-probs of the tokens after the first, and whether the server's sampled log-probs are processed."""
    with reading("reply with prompt_logprobs"):
        choice = reply["choices"][0]
        if not choice.get("prompt_logprobs"):
            raise EngineError("The vLLM server gives no prompt_logprobs, and each sync is checked by those.")
        pairs = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
        log_probs = [float(place[str(token)]["logprob"]) for token, place in pairs]
        return log_probs, abs(choice["logprobs"]["token_logprobs"][0]) < 1e-6  # top_k=1 leaves a certain token.
