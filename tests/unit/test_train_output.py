"""What grpo-train prints of a user's text."""

import pytest
from helpers import neuron_trainer, reference_trainer

from grpo_cli.output import format_warning, train_and_save


@pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])
def test_escape_codes_in_an_error_and_its_traceback_are_spelt_out(build, capsys, tmp_path):
    completion = "\x1b[2J\x9b\r\udcff"

    def reward(**_):
        raise ValueError(f"cannot grade {completion}")

    assert train_and_save(build({"output_dir": str(tmp_path)}, reward), build is reference_trainer) == 1
    printed = capsys.readouterr().err
    assert printed.count(r"cannot grade \x1b[2J\x9b\r\udcff") == 2
    assert "\x1b" not in printed


def test_escape_codes_in_a_warning_are_spelt_out():
    assert format_warning(UserWarning("é\x1b[2J\tb"), UserWarning, "a.py", 1) == "grpo-train: warning: é\\x1b[2J\tb\n"
