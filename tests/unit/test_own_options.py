"""Fitting a run to the options that a subject has."""

import re
from types import SimpleNamespace

import pytest

from conformance.api.job import Unsupported
from conformance.api.options import REQUIRED
from conformance.api.results import CannotRun
from conformance.subjects.declarations import declaration_of
from scenarios.runs import ADAM, BASE, KL, RLOO


def declared(**entries):
    return declaration_of(SimpleNamespace(conformance=entries))


def test_a_subject_that_says_nothing_gets_every_option():
    run = ADAM.but(top_k=3)
    assert declared().lacking(run) == []
    assert declared().given(declared().applied_to(run).options) == run.options


def test_an_option_that_is_lacking_matters_only_to_a_scenario_about_it():
    declaration = declared(takes=set(BASE.options) - {"top_k"})
    assert declaration.is_plain
    assert declaration.lacking(BASE) == declaration.lacking(BASE.but(top_k=0, top_entropy_quantile=1.0)) == []
    assert set(BASE.options) - set(declaration.given(BASE.options)) == {"top_k"}
    assert declaration.lacking(BASE.but(top_k=3, top_p=0.5, zero1=True)) == ["top_k", "zero1"]
    with pytest.raises(Unsupported, match="needs top_k=3, and the subject has no option top_k"):
        declaration.require_options(BASE.but(top_k=3))


def test_a_fixed_value_is_adopted_unless_the_scenario_is_about_another():
    declaration = declared(fixed={"loss_type": "grpo", "epsilon_high": 0.28})
    assert not declaration.is_plain
    assert declaration.applied_to(BASE).options == BASE.options | {"loss_type": "grpo", "epsilon_high": 0.28}
    assert "loss_type" not in declaration.applied_to(RLOO).options
    assert declaration.lacking(BASE.but(loss_type="grpo")) == []
    other = BASE.but(loss_type="dapo")
    assert declaration.applied_to(other).options["loss_type"] == "dapo"
    with pytest.raises(Unsupported, match="has loss_type fixed at 'grpo'"):
        declaration.require_options(other)


def test_a_kl_term_of_any_strength_serves_a_scenario_about_kl():
    declaration = declared(fixed={"beta": 0.04})
    assert (declaration.lacking(KL), declaration.applied_to(KL).options["beta"]) == ([], 0.04)
    assert declaration.applied_to(KL.but(beta=0.0)).options["beta"] == 0
    assert declared(takes=REQUIRED).lacking(KL) == ["beta"]


@pytest.mark.parametrize("run", [BASE, ADAM])
def test_a_run_is_fitted_to_adam_once(run):
    declaration = declared(takes=REQUIRED)
    fitted = declaration.applied_to(run)
    assert (declaration.lacking(run), fitted.options["optim"]) == ([], "adamw_torch")
    assert fitted.options["learning_rate"] < run.options["learning_rate"]
    assert declaration.applied_to(fitted) == fitted


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"takes": "top_k"}, "a list of the names of options"),
        ({"takes": REQUIRED[1:]}, "`takes` lacks num_generations"),
        ({"fixed": {"max_gradnorm": 1.0}}, "Did you mean max_grad_norm"),
        ({"fixed": {"max_grad_norm": -1}}, "max_grad_norm=-1"),
        ({"fixed": {"num_iterations": 2}}, "Let the adapter set it"),
        ({"fixed": {"std_epsilon": 1e-6}}, "is a convention"),
        ({"fixed": {"beta": 0.1}, "options": {"beta": 0.1}}, "in both"),
        ({"fixed": {"loss_type": "mine"}}, "Give its `objective`"),
        ({"options": {"optim": "adamw_torch"}}, "move it to `fixed`"),
    ],
)
def test_a_bad_declaration_of_options_is_refused(entries, message):
    with pytest.raises(CannotRun, match=re.escape(message)):
        declared(**entries)
