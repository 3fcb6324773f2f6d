import gc
import os

os.environ["PJRT_DEVICE"] = "CPU"
os.environ["USE_TORCH_XLA"] = "0"  # Keeps TRL off XLA. Our own back end does not ask transformers.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

from conformance.subjects import compile_quickly

gc.set_threshold(100_000)
compile_quickly()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=600)  # --hypothesis-profile long
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--evidence", action="store_true", help="also run the exhaustive tests, marked `evidence`")


def pytest_configure(config):
    config.addinivalue_line("markers", "evidence: exhaustive, so run only with --evidence or -m evidence")


def pytest_collection_modifyitems(config, items):
    if config.getoption("evidence") or "evidence" in config.getoption("markexpr"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("evidence")])
    items[:] = [item for item in items if not item.get_closest_marker("evidence")]
