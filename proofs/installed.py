"""Run the installed commands as a user would: outside the checkout, among files that could get in their way."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

IN_THE_WAY = {
    "pytest.ini": "[pytest]\naddopts = --no-such-flag -x\n",
    "conftest.py": "raise SystemExit('The suite loaded a conftest.py of the user.')\n",
    "sums.csv": "Prompt;Answer\n" + "".join(f"w{10 + n} w{20 + n};w{30 + n}\n" for n in range(4)),
    "script.py": """
from reference import GRPOConfig, GRPOTrainer
def reward(completion_ids, **_): return list(map(sum, completion_ids))
GRPOTrainer("model", reward, GRPOConfig(max_completion_length=4, output_dir="audited"), [{"prompt": "w9"}]).train()
""",
}
MAKE_MODEL = """
import shutil
from conformance.models import saved_model
from scenarios.kinds import Model
shutil.copytree(saved_model(Model())[0], "model")
"""


def main() -> None:
    import conformance

    if Path(conformance.__file__).is_relative_to(Path(__file__).parent.parent / "conformance"):
        raise SystemExit("This is the checkout, and not an installed copy.")
    programs = Path(sys.executable).parent
    audit, check, train = (str(shutil.which(f"grpo-{name}", path=programs)) for name in ("audit", "check", "train"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in IN_THE_WAY.items():
            (folder / file).write_text(text)
        flags = ["--reward", "exact_match", "length", "--max_completion_length=4", "--max_steps=2", "--output_dir=run"]
        for command in (
            [check, "xla", "-k", "objective/dapo", "--html=report.html"],
            [sys.executable, "-c", MAKE_MODEL],
            [train, "--model=model", "--data=sums.csv", *flags],
            [audit, "--html=audit.html", "--steps=1", "--run", "script.py"],
        ):
            subprocess.run(command, cwd=folder, check=True)
        if (folder / "trainer_output").exists():
            raise SystemExit("The check left files in the user's folder.")
        steps = [json.loads(line)["step"] for line in (folder / "run/log.jsonl").read_text().splitlines()]
        results = "report.html", "audit.html", "run/model.safetensors"
        if steps[-1] != 2 or not all((folder / each).exists() for each in results):
            raise SystemExit("A command ended without writing its results.")


if __name__ == "__main__":
    main()
