"""The pytest fixture `watch_xla`. pytest loads this wherever the package is installed, so it imports little."""

from typing import Any

import pytest

from . import watching


def pytest_collection_finish(session: pytest.Session) -> None:
    if any("watch_xla" in getattr(item, "fixturenames", ()) for item in session.items):
        try:
            watching.enable()  # Before any test can compile a graph
        except RuntimeError:
            return  # The tests that use the fixture will say so.


@pytest.fixture
def watch_xla() -> Any:
    """`with watch_xla() as watch: ...`, and then `watch.check(most_compiles=2)`."""
    return watching.watch_xla
