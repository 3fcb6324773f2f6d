"""Teach a small model to look a number up with a tool, and test it on names that it has not seen.

python examples/phone_book.py

The numbers are nowhere in the prompt, so the only way to a right answer is to call the tool and repeat what it says.
"""

import argparse
import random
from typing import Any

from peft import LoraConfig
from transformers import AutoTokenizer

from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = """Alice Ben Carl Dora Emma Frank Grace Henry Ida Jack Kate Leo Mary Nick Olga Paul Rose Sam Tom Vera Walter
Anna Bob Clara David Eve Fred George Helen Ivan Julia Karl Laura Mark Nora Oscar Peter Ruth Sarah Tim Victor Wendy
Adam Bella Chris Diana Eric Fiona"""
NUMBERS = {name: str(random.Random(name).randrange(100, 1000)) for name in NAMES.split()}
HELD_OUT = 16

# SmolLM2's own template has no tools. Models such as Qwen3 need neither of these.
CHAT_TEMPLATE = """\
{%- for turn in messages %}{{ "<|im_start|>" + turn.role + "\\n" + turn.content }}
{%- for call in turn.tool_calls or [] %}{{ call.function.name }}(
{{- call.function.arguments | dictsort | map("join", "=") | join }})
{%- endfor %}{{ "<|im_end|>\\n" }}{% endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}"""
CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"name": "{content}"}}}
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {"open": "lookup(name=", "close": ")", "repeats": True, "content": "text", "transform": CALL},
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def lookup(name: str) -> str:
    """Look up a phone number.

    Args:
        name: Whose number it is.
    """
    return NUMBERS[name]


def question(name: str) -> dict[str, str]:
    return {"role": "user", "content": f"Number of {name}?"}


def worked_example(name: str, number: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": "lookup", "arguments": {"name": name}}}
    return [
        question(name),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "lookup", "content": number},
        {"role": "assistant", "content": number},
    ]


def right_number(completions: list[list[dict[str, Any]]], number: list[str], **_: Any) -> list[float]:
    return [
        float(turns[-1] == {"role": "assistant", "content": n}) for turns, n in zip(completions, number, strict=True)
    ]


def found_it(completions: list[list[dict[str, Any]]], number: list[str], **_: Any) -> list[float]:
    return [
        float(any(turn["role"] == "tool" and turn["content"] == n for turn in turns))
        for turns, n in zip(completions, number, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--output_dir", default="trainer_output/phone-book")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    example = worked_example("Zoe", "417")
    rows = [{"prompt": [*example, question(name)], "number": number} for name, number in NUMBERS.items()]
    config = NeuronGRPOConfig(
        arguments.output_dir,
        backend=arguments.backend,
        max_steps=arguments.steps,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        num_generations_eval=4,
        max_completion_length=32,
        max_tool_calling_iterations=1,
        learning_rate=5e-4,
        save_strategy="no",
    )
    trainer = NeuronGRPOTrainer(
        MODEL,
        [right_number, found_it],
        config,
        train_dataset=rows[HELD_OUT:],
        eval_dataset=rows[:HELD_OUT],
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
        tools=[lookup],
    )

    def report(when: str) -> None:
        metrics = trainer.evaluate()
        right, found = (metrics[f"eval_rewards/{name}/mean"] for name in ("right_number", "found_it"))
        print(f"On {HELD_OUT} held-out names {when}: {found:.1%} looked up, and {right:.1%} right.", flush=True)

    report("before")
    trainer.train()
    trainer.save_model()
    report("after")


if __name__ == "__main__":
    main()
