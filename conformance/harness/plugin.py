"""The pytest plugin that turns the catalogue into tests, in the main process and in each worker."""

import gc

import pytest

from scenarios import CATALOGUE

from ..private.pytest import is_worker, match_only


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true")


def pytest_configure(config: pytest.Config) -> None:
    if is_worker(config):  # The libraries make a million objects, which each full collection would walk.
        gc.set_threshold(100_000)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    full = metafunc.config.getoption("full")
    chosen = [scenario for scenario in CATALOGUE.values() if full or not scenario.full_only]
    metafunc.parametrize("scenario", chosen, ids=[scenario.id for scenario in chosen])


def pytest_itemcollected(item: pytest.Item) -> None:
    match_only(item, scenario_id(item.nodeid))  # And not the names of this suite's files


def scenario_id(node_id: str) -> str:
    return node_id.partition("[")[2].removesuffix("]")
