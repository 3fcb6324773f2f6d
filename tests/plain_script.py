"""GRPO as people write it for themselves: its own names, one loss, AdamW, and `generate`. It knows nothing of ours."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Args:
    n_iters: int = 100
    questions_per_iter: int = 4
    rollouts: int = 8
    max_new: int = 256
    temp: float = 0.9
    lr: float = 5e-6
    ppo_epochs: int = 1
    kl_coef: float = 0.04


SYSTEM = "Think step by step."
CLIP = 0.2


def token_logps(model, seqs, attn, n_new, temp):
    positions = (attn.cumsum(-1) - 1).clamp(min=0)
    logits = model(input_ids=seqs, attention_mask=attn, position_ids=positions).logits[:, -n_new - 1 : -1]
    return -F.cross_entropy((logits / temp).transpose(1, 2), seqs[:, -n_new:], reduction="none")


@torch.no_grad()
def rollout(model, tok, batch, reward_fn, args):
    chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": ex["prompt"]}] for ex in batch]
    texts = [tok.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    enc = tok(texts, return_tensors="pt", padding=True, add_special_tokens=False)
    seqs = model.generate(
        **enc,
        do_sample=True,
        temperature=args.temp,
        top_k=0,
        top_p=1.0,
        max_new_tokens=args.max_new,
        num_return_sequences=args.rollouts,
        pad_token_id=tok.pad_token_id,
    )
    new = seqs[:, enc.input_ids.shape[1] :]
    ended = torch.isin(new, torch.tensor(model.generation_config.eos_token_id)).long()
    mask = ((ended.cumsum(1) - ended) == 0).long()
    attn = torch.cat([enc.attention_mask.repeat_interleave(args.rollouts, 0), mask], 1)
    answers = tok.batch_decode(new, skip_special_tokens=True)
    rewards = torch.tensor([reward_fn(answer.strip(), batch[i // args.rollouts]) for i, answer in enumerate(answers)])
    return seqs, attn, mask, rewards.view(len(batch), -1)


def train(model, tok, data, reward_fn, args, log_fn=lambda opt, **metrics: print(metrics)):
    tok.padding_side = "left"
    ref = copy.deepcopy(model).eval().requires_grad_(False)
    opt = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95), weight_decay=0.1)
    for it in range(args.n_iters):
        batch = [data[(it * args.questions_per_iter + i) % len(data)] for i in range(args.questions_per_iter)]
        seqs, attn, mask, rewards = rollout(model, tok, batch, reward_fn, args)
        adv = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True, unbiased=False) + 1e-8)
        adv = adv.view(-1, 1)
        with torch.no_grad():
            old_lp = token_logps(model, seqs, attn, mask.shape[1], args.temp)
            ref_lp = token_logps(ref, seqs, attn, mask.shape[1], args.temp)
        for _ in range(args.ppo_epochs):
            lp = token_logps(model, seqs, attn, mask.shape[1], args.temp)
            ratio = torch.exp((lp - old_lp) * mask)
            pg = -torch.min(ratio * adv, ratio.clamp(1 - CLIP, 1 + CLIP) * adv)
            kl = 0.5 * (ref_lp - lp) ** 2
            loss = ((pg + args.kl_coef * kl) * mask).sum() / mask.sum()
            opt.zero_grad()
            loss.backward()
            gnorm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            log_fn(opt, loss=loss.item(), grad_norm=gnorm.item(), reward=rewards.mean().item())
