"""The one pytest test, which `plugin` runs for each scenario."""

from dataclasses import asdict

import pytest

from conformance.results import CannotRun
from conformance.subjects import device_of, load_subject, source_of
from scenarios.kinds import Scenario


def test_it(scenario: Scenario, request: pytest.FixtureRequest) -> None:
    name = request.config.getoption("subject")
    try:
        subject = load_subject(name)
    except CannotRun as error:
        request.node.user_properties.append(("cannot_run", str(error)))
        request.session.shouldstop = str(error)
        raise
    request.node.user_properties.append(("subject", {"device": device_of(subject), "path": source_of(subject)}))
    # Only now, as loading the subject sets the environment that transformers reads on import.
    from conformance.judging import judge

    result = judge(scenario, subject, name)
    request.node.user_properties.append(("result", asdict(result)))
    if result.status == "unsupported":
        pytest.skip(result.message)
    if result.status != "pass":
        pytest.fail(result.message, pytrace=False)
