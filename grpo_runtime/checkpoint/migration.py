"""Fitting a saved run to the model as it is loaded now."""

from collections.abc import Iterable
from typing import Any


def migrate_text_only(state: dict[str, Any], live_names: Iterable[str], identity: dict[str, Any]) -> None:
    """A run on the text part of a composite model, such as Qwen3.5, goes on in the whole of it.

    The same weights are trained, in the same order. Only their names and the frozen weights beside them differ.
    """
    in_composite = {name.replace("language_model.", "", 1): name for name in live_names}
    if state["weights"].keys() != in_composite.keys():
        return
    for kind in ("weights", "ref_weights"):
        if isinstance(state[kind], dict):
            state[kind] = {in_composite[name]: weight for name, weight in state[kind].items()}
    if state["identity"]["base"] == identity["base"] - identity["base unused by text"]:
        state["identity"]["base"] = identity["base"]
