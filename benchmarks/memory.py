"""Print how far an update on one row of 8 completions of 250 tokens raises the peak memory, in MiB.

python benchmarks/memory.py [--backend eager] [--logit_chunk_tokens 4096] [--no_checkpointing]
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, LlamaConfig, PrinterCallback

from conformance.fixtures.models import build_tokenizer
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer

LENGTH = 250


def peak_mib() -> int:
    # Not getrusage(), whose peak a process inherits from the one that started it.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="xla")
    parser.add_argument("--logit_chunk_tokens", type=int, default=256)
    parser.add_argument("--no_checkpointing", dest="activation_checkpointing", action="store_false")
    options = {"max_steps": 1, "max_completion_length": LENGTH, "save_strategy": "no", "disable_tqdm": True}
    # A real vocabulary on a narrow model, so that activations and logits outweigh the weights.
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8, "num_attention_heads": 4}
    trainer = NeuronGRPOTrainer(
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=49152, **sizes)),
        lambda completions, **_: list(range(len(completions))),
        NeuronGRPOConfig(row_buckets=[2048], **vars(parser.parse_args()), **options),  # type: ignore[arg-type]
        [{"prompt": "w9 w10"}],
        processing_class=build_tokenizer(),
        sampler=lambda prompts, seeds: [[9] * LENGTH for _ in prompts],
    )
    trainer.pop_callback(PrinterCallback)
    before = peak_mib()
    trainer.train()
    print(peak_mib() - before)


if __name__ == "__main__":
    main()
