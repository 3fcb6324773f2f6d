"""What a reward function or a reward model is shown of a reply."""

from copy import deepcopy

import pytest
import torch
import yaml
from replies import QUESTION, byte_tokenizer, scored, tiny_config
from tokenizers import processors
from transformers import AutoModelForSequenceClassification
from trl.chat_template_utils import parse_response, qwen3_chat_template

import reference
from grpo_runtime.rewards.builtin import exact_match, math_answer, think_format
from grpo_runtime.rewards.completions import CompletionDecoder
from grpo_runtime.rewards.functions import RewardFunctions
from grpo_runtime.rewards.model import RewardModel
from grpo_runtime.rewards.turns import AssistantTurn

BOTH = pytest.mark.parametrize("impl", ["reference", "neuron"])
GRADERS = [think_format, math_answer, exact_match]
TAGS = ("<think>", "</think>")


def with_response_template(tags, opening="", special=True):
    tokenizer = byte_tokenizer(opening, tags * special)
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<turn>assistant\n",
        "fields": {
            "reasoning_content": {"open": tags[0], "close": tags[1], "content": "text"},
            "tool_calls": {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"},
            "content": {"close": "<eot>", "content": "text"},
        },
    }
    return tokenizer


def recorder(seen):
    def record(completions, **_):
        seen.extend(completions)
        return list(range(len(completions)))

    return record


@BOTH
@pytest.mark.parametrize(
    ("tokenizer", "prompt"),
    [
        (byte_tokenizer("<think>\n"), QUESTION),
        (byte_tokenizer("<think>\n", TAGS), QUESTION),
        (with_response_template(TAGS, "<think>\n", special=False), QUESTION),
        (byte_tokenizer(), "User: 2+2?\nAssistant: Let me see.\n<think>"),
        (byte_tokenizer(), "User: 2+2? Assistant: <think>"),
        (byte_tokenizer(), "User: 2+2? Assistant: <think>\nOkay,"),
        (byte_tokenizer(), "<turn>user\n2+2?<eot><turn>assistant\n<think>\nOkay,"),
        (byte_tokenizer("<think>\nOkay,"), QUESTION),
        (byte_tokenizer(), [*QUESTION, {"role": "assistant", "content": "<think>So"}]),
    ],
    ids=[
        "template",
        "special tokens",
        "response template",
        "text",
        "R1-zero",
        "begun",
        "templated",
        "begun by template",
        "prefill",
    ],
)
@pytest.mark.filterwarnings("error:A plain prompt")
@pytest.mark.filterwarnings("ignore:.*assistant's turn")
def test_a_reply_whose_reasoning_the_prompt_has_opened_is_graded_whole(impl, tokenizer, prompt):
    found = scored(impl, tokenizer, GRADERS, ["5?</think>\n4", "\\boxed{4}</think>5", "4", "4</think> "], prompt)
    assert found == [[1, 1, 0, 0], [1, 0, 0, 0], [1, 0, 0, 0]]


def test_so_it_is_by_a_reward_that_wraps_one_or_runs_in_a_worker():
    def wrapped(completions, **kwargs):
        return think_format([reply[0]["content"].strip() for reply in completions], **kwargs)

    found = scored("reference", byte_tokenizer("<think>"), wrapped, ["a</think>4 ", "4"], reward_timeout=60)
    assert found == [[1, 0]]


def test_a_wrapper_that_changes_the_text_or_drops_the_turns_is_told():
    def last_character(completions, **kwargs):
        return exact_match([reply[0]["content"][-1] for reply in completions], **kwargs)

    def forgetful(completions, **_):
        return think_format(completions)

    with pytest.warns(UserWarning, match="grades them as given"), pytest.warns(UserWarning, match="pass on the"):
        found = scored("reference", byte_tokenizer("<think>"), [last_character, forgetful], ["a</think>so 4", "5"])
    assert found == [[1, 0], [0, 0]]


@BOTH
def test_a_reward_gets_plain_strings_and_need_not_take_the_turns(impl):
    def strict(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra):
        return [float(yaml.safe_load(yaml.safe_dump(text)) == "4") for text in completions]

    assert scored(impl, byte_tokenizer(), strict, ["4", "5"], "Assistant: <think>") == [[1, 0]]


@BOTH
def test_with_no_prefill_a_reward_gets_trls_keywords_alone(impl):
    def strict(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra):
        return [float(text == "4") for text in completions]

    assert scored(impl, byte_tokenizer(), lambda **kwargs: strict(**kwargs), ["4", "5"], "2 + 2 =") == [[1, 0]]


def test_a_column_keeps_the_name_of_the_turns():
    def column(assistant_turns, **_):
        return assistant_turns

    rewards = RewardFunctions([column, exact_match], reference.GRPOConfig().runtime)
    rows, decoded = (
        [{"prompt": "It is", "answer": "4", "assistant_turns": 3}],
        [("4", AssistantTurn("It is ", "4", "4"))],
    )
    with pytest.warns(UserWarning, match="Rename the column"):
        assert rewards(rows, ["4"], [[0]], None, decoded)[0].tolist() == [[3, 1]]


@BOTH
def test_reasoning_that_is_prefilled_in_its_own_field_is_open(impl):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = qwen3_chat_template
    prompt = [*QUESTION, {"role": "assistant", "content": "", "reasoning_content": "Okay,"}]
    options = {"continue_final_message": "reasoning_content"}
    replies = [" hm</think>4", " maybe 4", " 4</think>5"]
    found = scored(impl, tokenizer, GRADERS, replies, prompt, chat_template_kwargs=options)
    assert found == [[1, 0, 1], [1, 0, 0], [1, 0, 0]]


def after_prefill(form, prefill, reward, replies):
    if form == "templated":
        return scored("neuron", byte_tokenizer(), reward, replies, f"<turn>user\n2+2?<eot><turn>assistant\n{prefill}")[
            0
        ]
    tokenizer = with_response_template(TAGS) if form == "parsed" else byte_tokenizer()
    prompt, options = [*QUESTION, {"role": "assistant", "content": prefill}], {"continue_final_message": True}
    return scored("reference", tokenizer, reward, replies, prompt, chat_template_kwargs=options)[0]


FORMS = pytest.mark.parametrize("form", ["chat", "parsed", "templated"])


@FORMS
@pytest.mark.parametrize(
    ("reward", "prefill", "right", "wrong"),
    [
        (math_answer, "<answer>", "4</answer> not 9", "9</answer> not 4"),
        (math_answer, "The answer is \\boxed{", "\\sqrt{16}}", "8} and not 4"),
        (exact_match, "It is", " 4", "4"),
    ],
)
def test_an_answer_is_read_with_its_prefill(form, reward, prefill, right, wrong):
    assert after_prefill(form, prefill, reward, [right, wrong]) == [1, 0]


@FORMS
@pytest.mark.parametrize(
    ("reward", "prefill", "right", "wrong"),
    [
        (math_answer, "It is \\boxed{4}.", " Yes, 4.", " Yes."),
        (math_answer, "<answer>4</answer> Again: <answer>", "4</answer> not 9", "9"),
        (exact_match, "4", " 4", ""),
    ],
)
def test_an_answer_in_the_prefill_earns_nothing(form, reward, prefill, right, wrong):
    with pytest.warns(UserWarning, match="prefill already holds the right answer"):
        assert after_prefill(form, prefill, reward, [right, wrong]) == [1, 0]


@BOTH
@pytest.mark.parametrize(
    ("prompt", "choice", "bare"),
    [
        ("2+2? Answer without using <think>", "as part of an instruction", 1),
        ("2+2?\n<think>", "as opening the reasoning", 0),
        ("2+2?\n<think>\nOkay,", "as opening the reasoning", 0),
    ],
)
def test_a_tag_that_may_be_either_gets_a_warning_that_names_the_choice(impl, prompt, choice, bare):
    with pytest.warns(UserWarning, match=choice):
        found = scored(impl, byte_tokenizer(), [math_answer, exact_match], ["4", "a</think>4", "5"], prompt)
    assert found == [[bare, 1, 0]] * 2


def test_a_tag_in_an_instruction_opens_nothing():
    prompt = [{"role": "user", "content": "2+2? Begin with <think>"}]
    found = scored("reference", byte_tokenizer(), GRADERS, ["a</think>4", "4", "<think>a</think>4"], prompt)
    assert found == [[0, 0, 1], [1, 1, 1], [1, 1, 1]]


@BOTH
def test_a_response_template_is_applied_as_trl_applies_it(impl):
    tokenizer, seen = with_response_template(("<muse>", "</muse>")), []
    replies = ["<muse>3?</muse>4", "<muse>4?</muse>3", "<muse>4", "4"]
    replies += ['<call>{"name": "add"}</call>', '<call>{"name": 1}</call>', "<call>{</call>"]
    found = scored(impl, tokenizer, [recorder(seen), think_format, math_answer], replies)
    prefix = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert seen == [[parse_response(tokenizer, tokenizer.encode(f"{each}<eot>"), prefix=prefix)] for each in replies]
    assert seen[0] == [{"role": "assistant", "reasoning_content": "3?", "content": "4"}]
    assert found[1:] == [[1, 1, 0, 0, 0, 0, 0], [1, 0, 0, 1, 0, 0, 0]]


@pytest.mark.parametrize(
    ("impl", "prompt", "first"),
    [("rloo", QUESTION, [{"role": "assistant", "content": "3?4"}]), ("neuron", "Hi", "3?4")],
)
def test_as_in_trl_it_is_not_applied_under_rloo_or_to_plain_text(impl, prompt, first):
    seen = []
    scored(impl, with_response_template(("<muse>", "</muse>")), recorder(seen), ["<muse>3?</muse>4", "4"], prompt)
    assert seen[0] == first


def judge(tokenizer, family="llama", **options):
    torch.manual_seed(0)
    config = tiny_config(tokenizer, family, num_labels=1, **options)
    return AutoModelForSequenceClassification.from_config(config).eval()


def alone(model, tokenizer, texts):
    ids = [torch.tensor([tokenizer.encode(text, add_special_tokens=False)]) for text in texts]
    return pytest.approx([model(each).logits.item() for each in ids])


@pytest.mark.parametrize(
    ("tokens", "models_pad"),
    [
        ({}, None),
        ({}, "<pad>"),
        ({"eos_token": None}, None),
        ({"pad_token": "<eot>"}, None),
        ({"pad_token": "<eot>"}, "<pad>"),
        ({"pad_token": "<pad>"}, "<eot>"),
        ({"pad_token": "<pad>", "padding_side": "left"}, "<pad>"),
    ],
)
def test_a_reward_model_scores_a_chat_as_it_would_alone(tokens, models_pad):
    tokenizer, replies = byte_tokenizer(**tokens), ["4", "It is five.", "", "<pad>"]
    model = judge(tokenizer, pad_token_id=models_pad and tokenizer.convert_tokens_to_ids(models_pad))
    texts = [f"<turn>user\n2+2?<eot><turn>assistant\n{reply}<eot>" for reply in replies]
    expected, before = alone(model, tokenizer, texts), deepcopy((model.config, tokenizer.pad_token))
    reward = RewardModel(model, tokenizer, reference.GRPOConfig(use_cpu=True))
    assert reward([QUESTION] * 4, [[{"role": "assistant", "content": reply}] for reply in replies]) == expected
    assert (model.config, tokenizer.pad_token) == before  # The tokenizer may be the policy's too.


@pytest.mark.parametrize(("family", "token", "ending"), [("llama", "bos_token", ""), ("bert", "cls_token", "<eot>")])
def test_a_reward_model_gets_its_special_tokens_once(family, token, ending):
    tokenizer = byte_tokenizer(**{token: "<turn>"})
    ids = [(name, tokenizer.convert_tokens_to_ids(name)) for name in ("<turn>", "<eot>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"<turn> $A {ending}".strip(), None, ids)
    model = judge(tokenizer, family)
    reward = RewardModel(model, tokenizer, reference.GRPOConfig(use_cpu=True))
    found = reward(["2+2?", "<turn>2+2?", QUESTION], [" 4", " 4", [{"role": "assistant", "content": "4"}]])
    texts = [f"<turn>2+2? 4{ending}", "<turn>2+2? 4", "<turn>user\n2+2?<eot><turn>assistant\n4<eot>"]
    assert found == alone(model, tokenizer, texts)


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), with_response_template(TAGS)], ids=["decoded", "parsed"])
def test_a_reward_model_reads_a_prefill_and_its_completion_as_one_turn(tokenizer):
    prompt, options = [*QUESTION, {"role": "assistant", "content": "It is"}], {"continue_final_message": True}
    prompt_ids = tokenizer.apply_chat_template(prompt, return_dict=False, **options)
    completion, turn = CompletionDecoder(tokenizer, options, True)(
        prompt, prompt_ids, tokenizer.encode(" 4<eot>"), " 4"
    )
    reward = RewardModel(model := judge(tokenizer), tokenizer, reference.GRPOConfig(chat_template_kwargs=options))
    assert reward([prompt], [completion], [turn]) == alone(
        model, tokenizer, ["<turn>user\n2+2?<eot><turn>assistant\nIt is 4<eot>"]
    )
