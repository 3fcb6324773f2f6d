"""The pytest plugin that turns the catalogue into tests, in the main process and in each worker."""

import gc
import os
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from ..api.lookup import scenario_ids, scenario_named
from ..api.settings import Settings
from ..api.text import storable
from ..private.pytest import is_worker, match_only, pipe_to_controller


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true")


def pytest_configure(config: pytest.Config) -> None:
    if is_worker(config):  # The libraries make a million objects, which each full collection would walk.
        gc.set_threshold(100_000)


def pytest_sessionstart(session: pytest.Session) -> None:
    """A worker's death shows as the end of its pipe, which a process that the subject has forked would hold open."""
    if not is_worker(session.config):
        return
    pipes, nowhere = [pipe_to_controller(session.config)], os.open(os.devnull, os.O_WRONLY)

    def let_go() -> None:
        if pipes:  # Not again in the fork's own forks, where the number may be another file's
            os.dup2(nowhere, pipes.pop(), inheritable=False)

    os.register_at_fork(after_in_child=let_go)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    full = metafunc.config.getoption("full")
    chosen = list(map(scenario_named, scenario_ids(Settings.current(), full)))
    metafunc.parametrize("scenario", chosen, ids=[scenario.id for scenario in chosen])


def pytest_itemcollected(item: pytest.Item) -> None:
    match_only(item, scenario_id(item.nodeid))  # And not the names of this suite's files


# xdist ends the whole run on a string that it cannot send in UTF-8. A subject's may be in its exception, its log
# records or its warnings, and a file's name in the command line.


def pytest_configure_node(node: Any) -> None:
    node.workerinput["mainargv"] = storable(node.workerinput["mainargv"])


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable() -> Generator[None, Any, Any]:
    return storable((yield))


@pytest.hookimpl(tryfirst=True)
def pytest_warning_recorded(warning_message: warnings.WarningMessage) -> None:
    # As a plain warning, whose class the command need not import from the subject
    warning_message.message, warning_message.category = storable(str(warning_message.message)), Warning
    warning_message.filename = storable(warning_message.filename)


def scenario_id(node_id: str) -> str:
    return node_id.partition("[")[2].removesuffix("]")
