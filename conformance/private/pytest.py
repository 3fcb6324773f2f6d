"""The internals of pytest and pytest-xdist."""

from typing import Any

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


def pipe_to_controller(config: pytest.Config) -> int:
    """A worker's, as a file descriptor."""
    plugins: set[Any] = config.pluginmanager.get_plugins()
    (worker,) = (plugin for plugin in plugins if type(plugin).__name__ == "WorkerInteractor")
    return worker.channel.gateway._io.outfile.fileno()
