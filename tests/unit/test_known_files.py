import pytest

from conformance.api.known_failures import Known, read_known
from conformance.api.results import CannotRun


def test_a_reason_may_be_repeated_by_an_alias(tmp_path):
    (file := tmp_path / "known.yaml").write_text("masks/bos: &why No BOS\nmasks/chat: *why")
    assert read_known(file) == dict.fromkeys(["masks/bos", "masks/chat"], Known("No BOS"))


def test_aliases_that_multiply_are_refused_with_their_line(tmp_path):
    levels = "".join(f"  - &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(6))
    (file := tmp_path / "known.yaml").write_text(f"masks/bos:\n  reason: x\n  stage:\n  - &a0 x\n{levels}")
    with pytest.raises(CannotRun, match=r"(?s)known\.yaml.*aliases repeat more than.*line 10"):
        read_known(file)
