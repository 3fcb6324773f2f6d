"""`python -m proofs.peers TRAINER`: a subclass is checked, and a script is audited, as their users would."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT, PROGRAMS = Path(__file__).parents[2], Path(sys.executable).parent
RECORDED = ("swift", "unsloth")


def report_of(program: str, *arguments: str) -> tuple[int, Any]:
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [str(PROGRAMS / program), f"--json={report}", *arguments]
        status = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False).returncode
        return status, json.loads(report.read_bytes()) if report.exists() else sys.exit(f"{program} wrote no report.")


def expect(found: object, right: object) -> None:
    if found != right:
        sys.exit(f"Expected {right}, but found {found}.")


def check_the_subclass(path: str) -> None:
    status, report = report_of("grpo-check", f"{path}:AlwaysScales", "-n0", "-k", "scale-group or scale-none")
    failures = {each["scenario"]: each["status"] != "pass" and each["stage"] for each in report["results"]}
    expect((status, failures), (1, {"rewards/scale-group": False, "rewards/scale-none": "advantages"}))


def check_the_worker(path: str) -> None:
    status, report = report_of("grpo-check", f"{path}:OwnWorker", "-n0", "-k", "objective/one-step")
    expect((status, report["results"][0]["stage"]), (1, "update"))


def audit_the_script(path: str) -> None:
    expect(report_of("grpo-audit", "--run", path, "group")[0], 0)
    status, report = report_of("grpo-audit", "--run", path, "none")
    expect((status, report["first_difference"]["stage"]), (1, "advantages"))


if __name__ == "__main__":
    (trainer,) = sys.argv[1:]
    check_the_subclass(file := str(Path(__file__).with_name(f"of_{trainer}.py")))
    if trainer == "verl":
        check_the_worker(file)
    if trainer in RECORDED:
        audit_the_script(file)
