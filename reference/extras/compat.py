"""For subclasses of a `GRPOTrainer` that had no core under it."""

import inspect
import warnings
from typing import Any

REPLACED_BY = {
    "draw": "sample_groups",
    "draw_with_signal": "replace_flat_groups",
    "learn_from": "step",
    "next_micro_batch": "micro_batch_rows",
    "truncate": "sample",
    "without_filters": "roll_out",
}


def in_loop(name: str) -> Any:
    return property(lambda self: getattr(self.loop, name), lambda self, value: setattr(self.loop, name, value))


class EarlierNames:
    entropy_coef, applied_entropy_coef = in_loop("entropy_coef"), in_loop("applied_entropy_coef")
    rollout, rollouts_taken, unused = in_loop("rollout"), in_loop("rollouts_taken"), in_loop("unused")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """An override that is never called would change the training in silence."""
        super().__init_subclass__(**kwargs)
        replaced = dict(REPLACED_BY)
        if "generate" in vars(cls) and "rows" in inspect.signature(vars(cls)["generate"]).parameters:
            replaced["generate"] = "sample, as generate takes token ids and seeds, and not rows"
        for name in sorted(replaced.keys() & vars(cls).keys()):
            advice = f"To change that stage, override {replaced[name]}."
            warnings.warn(f"GRPOTrainer does not call {cls.__name__}.{name} as it is. {advice}", stacklevel=2)
