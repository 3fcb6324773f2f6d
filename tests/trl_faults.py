"""Subclasses of TRL's trainer with a fault that only real inputs show, and the scenario that should catch each."""

import torch
import trl

from scenarios.vocabulary import ASSISTANT

IN_TRL = {}


def fault(scenario, stage, words):
    def register(trainer_class):
        IN_TRL.setdefault(scenario, []).append((trainer_class, stage, words))
        return trainer_class

    return register


def built(scenario, stage, words):
    """For a function that changes a trainer once it is built."""

    def register(change):
        def __init__(self, *args, **kwargs):
            trl.GRPOTrainer.__init__(self, *args, **kwargs)
            change(self)

        return fault(scenario, stage, words)(type(change.__name__, (trl.GRPOTrainer,), {"__init__": __init__}))

    return register


def chats(scenario, words):
    """For a function that changes each message on its way to the template."""

    def register(change):
        def tokenize(self, prompts):
            return trl.GRPOTrainer._tokenize_prompts(self, [list(filter(None, map(change, chat))) for chat in prompts])

        return fault(scenario, "masks", words)(
            type(change.__name__, (trl.GRPOTrainer,), {"_tokenize_prompts": tokenize})
        )

    return register


def rewarded(scenario, words):
    """For a function that changes what the rewards are given."""

    def register(change):
        def calculate(self, rows, prompts, completions, ids):
            return trl.GRPOTrainer._calculate_rewards(self, *change(self, rows, prompts, completions, ids), ids)

        methods = {"_calculate_rewards": calculate}
        return fault(scenario, "rewards", words)(type(change.__name__, (trl.GRPOTrainer,), methods))

    return register


@fault("text/sampled-tokens", "masks", "tokenised again")
class ThroughText(trl.GRPOTrainer):
    def _generate_single_turn(self, *args, **kwargs):
        ids, *others = super()._generate_single_turn(*args, **kwargs)
        return [self._tokenizer.encode(self._tokenizer.decode(each)) for each in ids], *others


@fault("text/history", "masks", "The end of the prompt is taken")
class FromTheFirstReply(trl.GRPOTrainer):
    def _generate(self, prompts):
        prompt_ids, completion_ids, *others = super()._generate(prompts)
        starts = [ids.index(ASSISTANT) + 2 if ASSISTANT in ids else len(ids) for ids in prompt_ids]
        rows = list(zip(prompt_ids, completion_ids, starts, strict=True))
        return [ids[:start] for ids, _, start in rows], [ids[start:] + reply for ids, reply, start in rows], *others


@rewarded("text/sampled-tokens", "Whitespace is stripped")
def stripped(self, rows, prompts, completions, ids):
    return rows, prompts, [text.strip() for text in completions]


@rewarded("text/sampled-tokens", "in `answer`")
def column_of_the_first_row(self, rows, prompts, completions, ids):
    return [row | {"answer": rows[0]["answer"]} for row in rows], prompts, completions


@rewarded("text/response-template", "not parsed")
def unparsed(self, rows, prompts, completions, ids):
    texts = self._tokenizer.batch_decode(ids, skip_special_tokens=True)
    is_chat = isinstance(prompts[0], list)
    return rows, prompts, [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]


@chats("text/system", "system messages")
def no_system(message):
    return message["role"] != "system" and message


@chats("text/history", "an earlier reply")
def no_earlier_reply(message):
    return message["role"] != "assistant" and message


@chats("text/tool-calls", "a tool's call")
def role_and_content(message):
    return {"role": message["role"], "content": message["content"]}


@built("text/template-options", "masks", "do not reach the template")
def no_template_options(trainer):
    trainer.chat_template_kwargs = {}


@built("text/padded-vocabulary", "log-probs", "more logits than the tokenizer")
def last_logits_ignored(trainer):
    trainer.model.lm_head.bias = torch.nn.Parameter(torch.zeros(trainer.model.config.vocab_size), requires_grad=False)
    trainer.model.lm_head.bias[len(trainer.processing_class) :] = -30


@built("text/reward-model", "rewards", "a reward model")
def scored_at_padding(trainer):
    trainer.reward_funcs[1].config.pad_token_id = 99


@built("models/default-attention", "log-probs", "the attention that transformers chooses")
def padding_seen_by_sdpa(trainer):
    if trainer.model.config._attn_implementation == "sdpa":
        trainer.model.model.register_forward_pre_hook(
            lambda _, a, k: (a, k | {"attention_mask": None}), with_kwargs=True
        )


@built("models/router-loss", "loss", "that of the run with router_loss=none")
def no_router_loss(trainer):
    trainer.router_aux_loss_coef = 0


@built("models/new-adapter", "gradient", "a new LoRA adapter")
def alpha_ignored(trainer):
    for layer in trainer.model.modules():
        getattr(layer, "scaling", None) and isinstance(layer.scaling, dict) and layer.scaling.update(default=1.0)


@built("models/activated-lora", "log-probs", "activated LoRA")
def always_active(trainer):
    for layer in trainer.model.modules():
        getattr(layer, "lora_variant", {}).clear()


@built("data/shuffled", "order", "shuffle_dataset=True is ignored")
def in_order(trainer):
    trainer.shuffle_dataset = False


@fault("data/reshuffled", "order", "seeded alike in each epoch")
class ShuffledOnce(trl.GRPOTrainer):
    def _get_train_sampler(self, dataset=None):
        return list(super()._get_train_sampler(dataset))


@fault("data/schedule-over-epochs", "update", "a linear schedule")
class HalfTheSchedule(trl.GRPOTrainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        return super().create_scheduler(int(num_training_steps / self.args.num_train_epochs), optimizer)


@fault("evaluation/between-passes", "masks", "an evaluation after each step")
class RolloutLost(trl.GRPOTrainer):
    def evaluate(self, *args, **kwargs):
        self._buffered_inputs = None
        return super().evaluate(*args, **kwargs)


@built("sampling/checkpoint-penalty", "sampling", "sets repetition_penalty")
def checkpoints_penalty(trainer):
    trainer.generation_config.repetition_penalty = trainer.model.generation_config.repetition_penalty


@fault("sampling/fresh-weights-unfiltered", "sampling", "not synced")
class NeverSynced(trl.GRPOTrainer):
    conformance = {"fixed": {"top_k": 0}}

    def __init__(self, model, **arguments):
        sampler = type(model).from_pretrained(model.name_or_path)
        super().__init__(model, **arguments)
        model.generate = sampler.generate


def episodes(scenario, stage, words):
    """For a function that changes what TRL's loop of tool calls gives."""

    def register(change):
        def loop(self, *args):
            mask, messages, ids, *rest = trl.GRPOTrainer._tool_call_loop(self, *args)
            return *change(self, mask, messages, ids), *rest

        return fault(scenario, stage, words)(type(change.__name__, (trl.GRPOTrainer,), {"_tool_call_loop": loop}))

    return register


@episodes("episodes/tool-tokens", "masks", "the tools' tokens trained on")
def answers_trained_on(_, mask, messages, ids):
    return [[1] * len(each) for each in mask], messages, ids


@episodes("episodes/tool-tokens", "masks", "trained on")
def later_turns_not_trained_on(_, mask, messages, ids):
    return [[int(all(each[: n + 1])) for n in range(len(each))] for each in mask], messages, ids


@episodes("episodes/turns", "rewards", "every message after it")
def last_message_alone_rewarded(_, mask, messages, ids):
    return mask, [each[-1:] for each in messages], ids


@fault("episodes/tool-tokens", "masks", "decoded and tokenised again")
class HistoryTokenisedAgain(trl.GRPOTrainer):
    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        tokenizer = self.processing_class
        return super()._generate_single_turn(
            [tokenizer.encode(tokenizer.decode(n)) for n in prompt_ids], *args, **kwargs
        )


@fault("episodes/turns", "masks", "A turn was sampled after")
class FirstCallAloneAnswered(trl.GRPOTrainer):
    def _get_tool_suffix_ids(self, tool_messages):
        return super()._get_tool_suffix_ids(tool_messages[:1])


@built("episodes/iteration-limit", "masks", "went on after its end")
def one_round_too_many(trainer):
    trainer.max_tool_calling_iterations += 1


@fault("episodes/failing-tool", "masks", "A turn was sampled after")
class ErrorsHidden(trl.GRPOTrainer):
    def _get_tool_suffix_ids(self, tool_messages):
        return super()._get_tool_suffix_ids(
            [m | {"content": ""} if "error" in m["content"] else m for m in tool_messages]
        )


@built("episodes/length-limit", "masks", "went on after its end")
def answers_not_counted(trainer):
    trainer.max_completion_length += 100


@fault("episodes/kl-and-ratio", "gradient", "times the right size")
class AnswersInTheLength(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        share = (inputs["completion_mask"] * inputs["tool_mask"]).sum() / inputs["completion_mask"].sum()
        return super()._compute_loss(model, inputs) * share


@built("episodes/environment", "masks", "A turn was sampled after")
def one_environment_for_all(trainer):
    trainer._environment_pool[None] *= 8


# TRL has these itself.
for name, stage in {
    **dict.fromkeys(("sampling/checkpoint-min-p", "sampling/checkpoint-no-repeat"), "sampling"),
    **dict.fromkeys(("models/pissa-reference", "models/merged-reference"), "loss"),
    "evaluation/short-batch": "evaluation",
}.items():
    fault(name, stage, "TRL is known to fail here")(trl.GRPOTrainer)
