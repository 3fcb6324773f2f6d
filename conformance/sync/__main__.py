"""python -m conformance.sync FOLDER writes the model that a real server must serve for `grpo-check --vllm`."""

import argparse
from pathlib import Path

from scenarios.runs import SERVED

parser = argparse.ArgumentParser(prog="python -m conformance.sync", description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
    parser.error(f"{folder} is in use. Give a new folder.")

from ..fixtures.models import build_model, build_tokenizer  # noqa: E402

build_model(SERVED).save_pretrained(folder)
build_tokenizer(adds_bos=SERVED.adds_bos).save_pretrained(folder)
