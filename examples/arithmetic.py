"""Teach a small model to answer sums with the bare number, and test it on sums that it has not seen.

python examples/arithmetic.py neuron
python examples/arithmetic.py reference
"""

import argparse
import random
from typing import Any

import torch
from peft import LoraConfig
from rewards import bare_answer
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 6
SAMPLES = 16
OPTIONS: dict[str, Any] = {
    "num_generations": 8,
    "per_device_train_batch_size": 32,
    "max_completion_length": LENGTH,
    "learning_rate": 5e-4,
}
LORA = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")


def split_sums() -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """a + b and b + a stay on the same side, so neither gives the other away."""
    pairs = [(a, b) for a in range(10) for b in range(a, 10)]
    random.Random(0).shuffle(pairs)

    def rows(chosen: list[tuple[int, int]]) -> list[dict[str, str]]:
        both_ways = sorted({order for a, b in chosen for order in ((a, b), (b, a))})
        return [{"prompt": f"Question: What is {a} + {b}?\nAnswer:", "answer": str(a + b)} for a, b in both_ways]

    return rows(pairs[14:]), rows(pairs[:14])


def accuracy(folder: str, rows: list[dict[str, str]]) -> float:
    """The fraction of sampled answers that are exactly right. transformers samples them, and neither trainer does."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rewards = []
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for row in rows:
            inputs = tokenizer(row["prompt"], return_tensors="pt")
            ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=LENGTH, num_return_sequences=SAMPLES)
            texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            rewards += bare_answer(texts, [row["answer"]] * SAMPLES)
    return sum(reward >= 1 for reward in rewards) / len(rewards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("impl", choices=["neuron", "reference"])
    parser.add_argument("--backend", default="auto", help="for neuron")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output_dir", default="trainer_output/arithmetic")
    arguments = parser.parse_args()

    train_rows, held_out = split_sums()
    print(f"Accuracy on {len(held_out)} held-out sums before: {accuracy(arguments.model, held_out):.1%}", flush=True)

    options = OPTIONS | {"output_dir": arguments.output_dir, "seed": arguments.seed, "max_steps": arguments.steps}
    if arguments.impl == "reference":
        from reference import GRPOConfig, GRPOTrainer

        reference = GRPOTrainer(arguments.model, bare_answer, GRPOConfig(**options), train_rows, peft_config=LORA)
        reference.train(lambda log: print(f"step {log['step']}: reward {log['reward']:.2f}", flush=True))
        reference.save_model()
    else:
        from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer

        config = NeuronGRPOConfig(**options, backend=arguments.backend, logging_steps=5, save_strategy="no")
        trainer = NeuronGRPOTrainer(arguments.model, bare_answer, config, train_rows, peft_config=LORA)
        trainer.train()
        trainer.save_model()

    print(f"Accuracy on {len(held_out)} held-out sums after: {accuracy(arguments.output_dir, held_out):.1%}")


if __name__ == "__main__":
    main()
