"""Train a shrunken copy of every causal LM in transformers for a step, and compare it with the reference.

python benchmarks/model_survey.py [--backend xla] [MODEL_TYPE ...]

Set XLA_DISABLE_FUNCTIONALIZATION=1 to run torch-xla as Neuron does.
"""

import argparse
import copy
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import reference
from conformance.fixtures.models import build_tokenizer, randomize
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from scenarios import vocabulary
from scenarios.recordings import Recording

# Each is set if a config has it. The longer prompt runs past the windows.
WINDOWS = dict.fromkeys(("sliding_window", "attention_chunk_size", "window_size"), 18)
SIZES: dict[str, Any] = {
    **dict.fromkeys(("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input"), vocabulary.SMALL),
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "decoder_ffn_dim"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "mamba_chunk_size"), 16),
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts", "rotary_dim"), 4),
    **{"num_key_value_heads": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "num_kv_shared_layers": 0},
    **{"pad_token_id": vocabulary.PAD, "bos_token_id": vocabulary.BOS, "eos_token_id": vocabulary.EOS},
    "is_decoder": True,
}
MOST_WEIGHTS = 5_000_000
ROWS = [{"prompt": prompt.prompt} for prompt in Recording(prompt_words=(12, 21)).prompts(1, 1)]
TOP_K, MAX_GAP = 2, 1e-3
OPTIONS: dict[str, Any] = {
    **{"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 6, "top_k": TOP_K},
    **{"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "shuffle_dataset": False},
}


def reward(completions: list[str], **_: Any) -> list[int]:
    return list(range(len(completions)))


def shrunken(model_type: str) -> Any:
    usual = AutoConfig.for_model(model_type)
    settable = {
        name for name in SIZES if hasattr(usual, name) and not isinstance(getattr(type(usual), name, 0), property)
    }
    options = {name: SIZES[name] for name in settable}
    options |= {name: size for name, size in WINDOWS.items() if getattr(usual, name, None)}
    if "kv_lora_rank" in options:
        options["num_key_value_heads"] = SIZES["num_attention_heads"]
    config = AutoConfig.for_model(model_type, **options)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("it did not shrink")
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    randomize(dict(model.named_parameters()))
    with torch.no_grad():
        model(input_ids=torch.tensor([list(vocabulary.ORDINARY)]), use_cache=False)
    return model


def weights_of(model: Any) -> torch.Tensor:
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def survey(model_type: str, backend: str) -> tuple[str, str]:
    try:
        model = shrunken(model_type)
    except Exception as error:
        return "not built", str(error)
    twin, start, tokenizer = copy.deepcopy(model), weights_of(model), build_tokenizer()
    quiet: dict[str, Any] = {"disable_tqdm": True, "save_strategy": "no", "router_aux_loss_coef": 0.0}
    config = NeuronGRPOConfig(backend=backend, **OPTIONS | quiet)
    try:
        trainer = NeuronGRPOTrainer(model, reward, config, ROWS, processing_class=tokenizer)
    except ValueError as error:
        return "refused", str(error)
    trainer.pop_callback(PrinterCallback)
    trainer.train()
    assert trainer.last_update

    samples = trainer.last_update.samples
    for sample in samples:
        with torch.no_grad():
            logits_LV = twin(
                input_ids=torch.tensor([sample.prompt_ids + sample.completion_ids]), use_cache=False
            ).logits[0]
        for logits_V, token in zip(logits_LV[len(sample.prompt_ids) - 1 : -1], sample.completion_ids, strict=True):
            if logits_V[token] < logits_V.topk(TOP_K).values[-1] - 1e-3:
                return "WRONG", "it sampled a token outside its top-k"
    completions = [sample.completion_ids for sample in samples]

    def update_of_reference(model: Any) -> torch.Tensor:
        config = reference.GRPOConfig(use_cpu=True, save_strategy="no", **OPTIONS)
        reference.GRPOTrainer(
            model, reward, config, ROWS, processing_class=tokenizer, sampler=lambda *_: completions
        ).train()
        return weights_of(model) - start

    expected = update_of_reference(copy.deepcopy(twin))
    if not expected.any():
        return "not built", "its samples were all alike, so there is no update to compare"
    gap = (weights_of(trainer.model) - start - expected).norm() / expected.norm()
    if gap < MAX_GAP:
        return "packed" if trainer.facts.packed else "plain", f"update within {gap:.0e}"
    rounding = (update_of_reference(twin.double()) - expected).norm() / expected.norm()
    outcome = "undecided" if gap < 2 * rounding else "WRONG"
    return outcome, f"update off by {gap:.0e}, and the reference's by {rounding:.0e} from its own in fp64"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--backend", default="eager")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes: Counter[str] = Counter()
    for model_type in arguments.model_types:
        try:
            outcome, note = survey(model_type, arguments.backend)
        except Exception as error:
            outcome, note = "CRASHED", f"{type(error).__name__}: {error}"
        outcomes[outcome] += 1
        print(f"{model_type:28} {outcome:9} {' '.join(note.split()):.150}", flush=True)
    print(dict(outcomes))
    raise SystemExit(1 if outcomes["WRONG"] or outcomes["CRASHED"] else 0)


if __name__ == "__main__":
    main()
