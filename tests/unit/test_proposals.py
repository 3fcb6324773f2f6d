from conformance.api.proposals import proposal, proposed_entries
from conformance.api.results import Result


def failure(convention, status="fail", **effects):
    return Result("any", status, details={"convention": convention, "effects": effects})


def test_proposals_are_merged_and_the_best_measured_value_wins():
    results = [
        failure({"std_epsilon": 1e-8, "fixed": {"beta": 0.04}}, std_epsilon=0.4),
        failure({"std_epsilon": 1e-6, "fixed": {"loss_type": "dapo"}}, std_epsilon=1e-4),
        failure({"kl_clamp": 10.0}, status="known"),
        Result("any", "fail"),
    ]
    entries = {"fixed": {"beta": 0.04, "loss_type": "dapo"}, "std_epsilon": 1e-8}
    assert proposed_entries(results) == proposed_entries(results[::-1]) == entries
    assert "explain 2 of 3 failures" in proposal(results)
    assert proposal(results[2:]) == ""
