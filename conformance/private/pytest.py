"""The internals of pytest and pytest-xdist."""

import pytest


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def stop_workers(config: pytest.Config, reason: str) -> None:
    if controller := config.pluginmanager.get_plugin("dsession"):
        controller.shouldstop = reason


def match_only(item: pytest.Item, name: str) -> None:
    """Have `-k` match this name alone. It reads the names of an item and of all its parents."""
    item.name = name
    for parent in item.listchain()[:-1]:
        parent.name = ""
