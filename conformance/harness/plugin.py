"""The pytest plugin that turns the catalogue into tests, in the main process and in each worker."""

import gc

import pytest

from scenarios import CATALOGUE


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--subject")
    parser.addoption("--traces")
    parser.addoption("--time-limit", type=float, default=0)
    parser.addoption("--full", action="store_true")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # The libraries make a million objects, which each full collection would walk.
        gc.set_threshold(100_000)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    full = metafunc.config.getoption("full")
    chosen = [scenario for scenario in CATALOGUE.values() if full or not scenario.full_only]
    metafunc.parametrize("scenario", chosen, ids=[scenario.id for scenario in chosen])


def pytest_itemcollected(item: pytest.Item) -> None:
    # `-k` reads the names of an item and of its parents. It should match scenario ids, and not this suite's files.
    item.name = scenario_id(item.nodeid)
    for parent in item.listchain()[:-1]:
        parent.name = ""


def scenario_id(node_id: str) -> str:
    return node_id.partition("[")[2].removesuffix("]")
