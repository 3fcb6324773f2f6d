"""The one pytest test, which `plugin` runs for each scenario."""

from dataclasses import asdict

import pytest

from scenarios.kinds import Scenario


def test_it(scenario: Scenario, request: pytest.FixtureRequest) -> None:
    from conformance.subjects import load_subject

    name = request.config.getoption("subject")
    subject = load_subject(name)  # First, as it sets the environment that transformers reads on import.
    from conformance.judging import judge

    result = judge(scenario, subject, name)
    request.node.user_properties.append(("result", asdict(result)))
    if result.status == "unsupported":
        pytest.skip(result.message)
    if result.status != "pass":
        pytest.fail(result.message, pytrace=False)
