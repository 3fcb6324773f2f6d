import gc
import os
import warnings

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

# The tests of `nox -s quick`, by parts of their ids. A test may also take the mark itself.
QUICK = (
    "tests/unit/",
    "test_a_name_keeps_its_import_path",
    "test_every_scenario_keeps_its_id",
    "test_every_scenario_has_a_fault",
    "test_a_run_draws_the_same_tokens",
    "[A gradient half a percent too large]",
    "[Logits not shifted]",
    "[The stop token not trained on]",
    "[No optimizer step]",
)


def pytest_addoption(parser):
    parser.addoption("--evidence", action="store_true", help="also run the exhaustive tests, marked `evidence`")


def pytest_configure(config):
    config.addinivalue_line("markers", "evidence: exhaustive, so run only with --evidence or -m evidence")
    config.addinivalue_line("markers", "quick: part of `nox -s quick`")


@pytest.hookimpl(tryfirst=True)  # Before -m selects by the marks
def pytest_collection_modifyitems(config, items):
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS:  # All the tests were collected.
        for part in QUICK:
            if not any(part in item.nodeid for item in items):
                warnings.warn(f"No test matches {part!r}, of QUICK in tests/conftest.py.", stacklevel=1)
    exhaustive = {item for item in items if item.get_closest_marker("evidence")}
    for item in items:
        if item not in exhaustive and any(part in item.nodeid for part in QUICK):
            item.add_marker("quick")
    if not config.getoption("evidence") and "evidence" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=list(exhaustive))
        items[:] = [item for item in items if item not in exhaustive]
