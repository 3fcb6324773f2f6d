"""Finding the completions that were trained on in their rollout: each once in a pass, with the tokens that count."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..api.results import Finding
from ..trace.format import Trained
from .inputs import Inputs
from .ledger import differs


@dataclass
class RolloutInUse:
    exact: Any
    rounded: Any
    has_log_probs: bool  # Those of the policy that sampled it
    used: int = 0  # Micro-batches
    left: list[int] = field(default_factory=list)  # The rows that this pass has yet to take

    def __post_init__(self) -> None:
        pairs = zip(self.exact.completion_ids, self.exact.mask_BT.tolist(), strict=True)
        self.counted = [list(compress(ids, mask)) for ids, mask in pairs]

    def begin_micro_batch(self, config: Any) -> None:
        if self.used % config.micro_batches_per_rollout == 0:
            self.left = list(range(len(self.counted)))
        self.used += 1

    def is_used_up(self, config: Any) -> bool:
        return self.used >= config.micro_batches_per_rollout * config.num_iterations

    def take(self, sample: Trained) -> int | None:
        """Equal completions may have different rewards, and are told apart by their advantages."""
        rows = [row for row in self.left if self.holds(row, sample)]
        given = torch.tensor(sample.advantage or 0.0, dtype=torch.float64).mean()
        row = min(
            rows, key=lambda row: abs(given - advantages_of(self.exact, row).mean().nan_to_num()).item(), default=None
        )
        if row is not None:
            self.left.remove(row)
        return row

    def holds(self, row: int, sample: Trained) -> bool:
        return self.exact.prompt_ids[row] == sample.prompt_ids and self.counted[row] == sample.completion_ids

    def mismatch(self, sample: Trained, inputs: Inputs) -> Iterator[Finding]:
        rows, found = range(len(self.counted)), sample.completion_ids
        if any(self.holds(row, sample) for row in rows):
            shown = f"{inputs.tokenizer.decode(found)!r:.300}"
            yield differs("masks", "A completion is trained on twice in one pass over its rollout.", found=shown)
            return

        def distance(row: int) -> tuple[bool, int]:
            return self.exact.prompt_ids[row] != sample.prompt_ids, len(
                set(found) ^ set(self.exact.completion_ids[row])
            )

        row = min(self.left or rows, key=distance)
        prompt, right = self.exact.prompt_ids[row], self.counted[row]
        if found == right or not right:
            cause = "" if right else "mask_truncated_completions is ignored."
            message = "A completion is trained on after another prompt than it was sampled after."
            if not right:
                yield differs("masks", "A completion that should be masked is trained on.", cause)
            yield inputs.other_tokens("masks", message, sample.prompt_ids, prompt, "")
        cause = inputs.completion_cause(found, right, prompt) if found and right else "A whole completion is masked."
        yield inputs.other_tokens("masks", "Other tokens are trained on than were sampled.", found, right, cause)


def advantages_of(rollout: Any, row: int) -> Tensor:
    """One for each token that counts."""
    by_token_BT, mask_T = rollout.token_advantages_BT, rollout.mask_BT[row]
    found = rollout.advantages_B[row].expand(len(mask_T)) if by_token_BT is None else by_token_BT[row]
    return found[mask_T].double()
