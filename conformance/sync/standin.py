"""A small engine with vLLM's endpoints. It loads what it is sent, and rejects the names that vLLM would pass over."""

import json
import random
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from .llama import Cache, Llama
from .remote import Reply

MAX_LORA_RANK, CACHE_BLOCK = 16, 16


class Rejected(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def processed(logits_NV: Tensor, options: Any) -> Tensor:
    """Log-probs after the temperature, min-p, top-k and top-p, in vLLM's order."""
    logits_NV = logits_NV / options.get("temperature", 1)
    probs_NV = logits_NV.softmax(-1)
    is_out_NV = probs_NV < (options.get("min_p") or 0) * probs_NV.amax(-1, keepdim=True)
    is_likelier_NVV = probs_NV[:, None, :] > probs_NV[:, :, None]
    if (top_k := options.get("top_k") or 0) > 0:
        is_out_NV |= is_likelier_NVV.sum(-1) >= top_k
    if (top_p := options.get("top_p", 1)) < 1:
        kept_NV = logits_NV.masked_fill(is_out_NV, -torch.inf).softmax(-1)
        is_out_NV |= (is_likelier_NVV * kept_NV[:, None, :]).sum(-1) >= top_p
    return logits_NV.masked_fill(is_out_NV, -torch.inf).log_softmax(-1)


class StandIn:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """The model gives only the shape."""
        self.config, self.tokenizer, self.lock = model.config, tokenizer, Lock()
        self.shapes = {name: tuple(each.shape) for name, each in model.state_dict().items()}
        self.wrong_names: list[str] = []

    def start_on(self, folder: str) -> None:
        with self.lock:
            self.base, self.label = folder, "default"
            self.models = {folder: self.loaded(folder)}
            self.prefixes: dict[tuple[Any, ...], Cache] = {}

    def answer(self, path: str, body: Any = None) -> Reply:
        routes: dict[str, Any] = {
            "/health": lambda _: "",
            "/v1/models": lambda _: {"data": [{"id": name} for name in self.models]},
            "/server_info": lambda _: {"vllm_config": {"model_config": {"dtype": "torch.float32"}}},
            "/detokenize": lambda body: {"prompt": self.tokenizer.decode(body["tokens"])},
            "/weight_info": lambda _: {"weight_version": self.label},
            "/update_weight_version": lambda body: setattr(self, "label", body["new_version"]),
            "/reset_prefix_cache": self.clear_cache,
            "/collective_rpc": self.reload,
            "/v1/load_lora_adapter": self.load_adapter,
            "/v1/unload_lora_adapter": self.unload_adapter,
            "/v1/completions": self.complete,
        }
        if not (route := routes.get(path.partition("?")[0])):
            return Reply(404, {"detail": "Not Found"})
        try:
            with self.lock, torch.no_grad():
                return Reply(200, route(body))
        except Rejected as error:
            return Reply(error.status, {"error": {"message": str(error)}})
        except (LookupError, TypeError, ValueError) as error:
            return Reply(400, {"error": {"message": f"{type(error).__name__}: {error}"}})

    def check_names(self, sent: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
        found = {
            "unknown": sent.keys() - shapes.keys(),
            "missing": shapes.keys() - sent.keys(),
            "of the wrong shape": {name for name in sent.keys() & shapes.keys() if sent[name].shape != shapes[name]},
        }
        if wrong := [f"{len(names)} {kind}, such as {min(names)}" for kind, names in found.items() if names]:
            self.wrong_names.append("; ".join(wrong))
            raise Rejected(500, f"Of the weights: {self.wrong_names[-1]}")

    def loaded(self, folder: str) -> Llama:
        if not Path(folder).is_dir():
            raise Rejected(500, f"Repo id must be the name of a repository: {folder!r}")
        sent = {name: each for path in Path(folder).glob("*.safetensors") for name, each in load_file(path).items()}
        self.check_names(sent, self.shapes)
        return Llama(self.config, {name: each.to(torch.float32, copy=True) for name, each in sent.items()})

    def reload(self, body: Any) -> None:
        if body["method"] != "reload_weights":
            raise Rejected(500, f"The stand-in has no method {body['method']!r}.")
        self.models[self.base] = self.loaded(body.get("kwargs", {}).get("weights_path", self.base))

    def clear_cache(self, _: Any) -> dict[str, bool]:
        self.prefixes.clear()
        return {"success": True}

    def load_adapter(self, body: Any) -> str:
        name, folder = body["lora_name"], Path(body["lora_path"])
        if name in self.models and not body.get("load_inplace"):
            raise Rejected(400, f"{name!r} is loaded already.")
        if not (folder / "adapter_config.json").is_file():
            raise Rejected(404, f"No adapter found for {folder}")
        config = json.loads((folder / "adapter_config.json").read_text())
        sent, rank = load_file(folder / "adapter_model.safetensors"), config["r"]
        if rank > MAX_LORA_RANK:
            raise Rejected(500, f"The rank {rank} is over max_lora_rank, {MAX_LORA_RANK}.")
        weights = dict(self.models[self.base].weights)
        shapes: dict[str, tuple[int, ...]] = {}
        layers = {
            name: f"base_model.model.{name.removesuffix('.weight')}"
            for name in weights
            if name.split(".")[-2] in config["target_modules"]
        }
        for own, path in layers.items():
            shapes[f"{path}.lora_A.weight"] = (rank, self.shapes[own][1])
            shapes[f"{path}.lora_B.weight"] = (self.shapes[own][0], rank)
        self.check_names(sent, shapes)
        scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
        for own, path in layers.items():
            down_rI, up_Or = (sent[f"{path}.lora_{kind}.weight"].float() for kind in "AB")
            weights[own] = weights[own] + scale * up_Or @ down_rI
        self.models[name] = Llama(self.config, weights)
        return "Success"

    def unload_adapter(self, body: Any) -> str:
        if body["lora_name"] == self.base or not self.models.pop(body["lora_name"], None):
            raise Rejected(404, f"There is no adapter {body['lora_name']!r}.")
        return "Success"

    def complete(self, body: Any) -> dict[str, Any]:
        if (name := body["model"]) not in self.models:
            raise Rejected(404, f"There is no model {name!r}.")
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        choices = [choice for prompt in prompts for choice in self.choices(name, prompt, body)]
        return {"model": name, "choices": [choice | {"index": index} for index, choice in enumerate(choices)]}

    def choices(self, name: str, prompt: list[int], body: Any) -> list[dict[str, Any]]:
        model, count, limit = self.models[name], body.get("n", 1), body.get("max_tokens", 16)
        if len(prompt) + limit > model.config.max_position_embeddings:
            raise Rejected(400, "The prompt and its completion are over this model's context length.")
        stops = {*body.get("stop_token_ids", ()), *([] if body.get("ignore_eos") else [model.config.eos_token_id])}
        scores_prompt = body.get("prompt_logprobs") is not None
        cached = 0 if scores_prompt else (len(prompt) - 1) // CACHE_BLOCK * CACHE_BLOCK
        logits_GLV, cache = model(torch.tensor([prompt[cached:]] * count), self.prefix(name, prompt[:cached]))
        shared: dict[str, Any] = {"prompt_token_ids": prompt, "finish_reason": "length"}
        if scores_prompt:
            scores = zip(prompt[1:], logits_GLV[0, :-1].log_softmax(-1), strict=True)
            shared["prompt_logprobs"] = [None, *({str(token): {"logprob": row[token].item()}} for token, row in scores)]
        choices: list[dict[str, Any]] = [
            shared | {"token_ids": [], "logprobs": {"token_logprobs": []}} for _ in range(count)
        ]
        generator = torch.Generator().manual_seed(body.get("seed", random.SystemRandom().getrandbits(62)))
        for _ in range(limit):
            log_probs_GV = processed(logits_GLV[:, -1], body)
            tokens_G1 = torch.multinomial(log_probs_GV.exp(), 1, generator=generator)
            for choice, token, row_V in zip(choices, tokens_G1[:, 0].tolist(), log_probs_GV, strict=True):
                if choice["finish_reason"] == "length":
                    choice["token_ids"].append(token)
                    choice["logprobs"]["token_logprobs"].append(row_V[token].item())
                    choice["finish_reason"] = "stop" if token in stops else "length"
            logits_GLV, cache = model(tokens_G1, cache)
        return choices

    def prefix(self, name: str, tokens: list[int]) -> Cache:
        """As in vLLM, the cache goes by the model's name, and new weights under that name leave it as it is."""
        if tokens and (name, *tokens) not in self.prefixes:
            self.prefixes[name, *tokens] = self.models[name](torch.tensor([tokens]), [])[1]
        return self.prefixes.get((name, *tokens), [])
