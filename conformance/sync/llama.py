"""Llama's forward pass, for the stand-in. transformers' own is not safe to run beside a subject's in another thread."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

Cache = list[tuple[Tensor, Tensor]]  # For each layer, the keys and the values so far
ROPE_THETA = 10_000


@dataclass
class Llama:
    config: Any
    weights: dict[str, Tensor]

    def __call__(self, ids_BL: Tensor, past: Cache) -> tuple[Tensor, Cache]:
        """The logits, and a longer cache."""
        start, width = past[0][0].shape[2] if past else 0, self.config.head_dim
        places_L = torch.arange(start, start + ids_BL.shape[1])
        angles_LD = (places_L[:, None] * ROPE_THETA ** -(torch.arange(0, width, 2) / width)).repeat(1, 2)
        sees_LS = torch.arange(start + ids_BL.shape[1]) <= places_L[:, None]

        def heads(x_BLE: Tensor, name: str, rotated: bool = True) -> Tensor:
            x_BHLD = self.linear(x_BLE, name).unflatten(-1, (-1, width)).transpose(1, 2)
            first, second = x_BHLD.chunk(2, -1)
            return x_BHLD * angles_LD.cos() + torch.cat([-second, first], -1) * angles_LD.sin() if rotated else x_BHLD

        x_BLE, cache = self.weights["model.embed_tokens.weight"][ids_BL], []
        for index in range(self.config.num_hidden_layers):
            layer = f"model.layers.{index}"
            normed_BLE, attention = self.norm(x_BLE, f"{layer}.input_layernorm"), f"{layer}.self_attn"
            new = heads(normed_BLE, f"{attention}.k_proj"), heads(normed_BLE, f"{attention}.v_proj", rotated=False)
            keys, values = (
                torch.cat([past[index][kind].expand(len(ids_BL), -1, -1, -1), each], 2) if past else each
                for kind, each in enumerate(new)
            )
            cache.append((keys, values))
            queries = heads(normed_BLE, f"{attention}.q_proj")
            mixed_BHLD = scaled_dot_product_attention(queries, keys, values, sees_LS, enable_gqa=True)
            x_BLE = x_BLE + self.linear(mixed_BHLD.transpose(1, 2).flatten(2), f"{attention}.o_proj")
            normed_BLE = self.norm(x_BLE, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(normed_BLE, f"{layer}.mlp.{name}") for name in ("gate_proj", "up_proj"))
            x_BLE = x_BLE + self.linear(silu(gate) * up, f"{layer}.mlp.down_proj")
        return self.linear(self.norm(x_BLE, "model.norm"), "lm_head"), cache

    def linear(self, x: Tensor, name: str) -> Tensor:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x: Tensor, name: str) -> Tensor:
        return (
            x * (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).rsqrt() * self.weights[f"{name}.weight"]
        )
