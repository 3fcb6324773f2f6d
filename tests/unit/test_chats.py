"""The tokens that each trainer makes of a prompt that can be read in two ways."""

from pathlib import Path

import pytest
import trl
from datasets import Dataset
from helpers import neuron_trainer, reference_trainer

from conformance.fixtures.models import build_tokenizer
from grpo_runtime.chat import ChatTemplate
from reference.prompts import encode_prompt

both = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])
QUESTION = [{"role": "user", "content": "w10"}]
PREFILLED = [*QUESTION, {"role": "assistant", "content": "w11"}]
TEMPLATED = "<bos> <user> w10 <end> <assistant>"
pytestmark = pytest.mark.filterwarnings("error:Row")


def real_template(name):
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<think>"])
    tokenizer.chat_template = (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text("utf-8")
    return ChatTemplate(tokenizer, None)


def given_to_model(build, prompts, **template_options):
    asked = []

    def sampler(prompt_ids, seeds):
        asked.extend(prompt_ids)
        return [[20 + index] for index in range(len(seeds))]

    options = {"max_steps": 1, "shuffle_dataset": False, "chat_template_kwargs": template_options}
    trainer = build(options, rows=[{"prompt": prompt} for prompt in prompts], sampler=sampler)
    trainer.train()
    return trainer.processing_class.batch_decode(asked[::4])


@both
def test_a_last_turn_of_the_assistants_is_continued_and_that_is_said_once(build):
    with pytest.warns(
        UserWarning, match=r"Row 1 of train_dataset ends on an assistant's turn.*<assistant> w11'"
    ) as said:
        assert given_to_model(build, [QUESTION, PREFILLED, PREFILLED]) == [TEMPLATED, f"{TEMPLATED} w11"]
    assert sum("assistant's turn" in str(each.message) for each in said) == 1


@both
@pytest.mark.parametrize(("continues", "ending"), [(True, "w11"), (False, "w11 <end> <assistant>")])
def test_the_user_can_choose_to_continue_that_turn_or_to_close_it(build, continues, ending):
    found = given_to_model(build, [QUESTION, PREFILLED], continue_final_message=continues)
    assert found == [TEMPLATED, f"{TEMPLATED} {ending}"]


@both
@pytest.mark.parametrize("options", [{}, {"continue_final_message": True}])
def test_a_last_turn_that_calls_a_tool_is_closed(build, options):
    call = [*QUESTION, PREFILLED[-1] | {"tool_calls": [{"name": "add", "arguments": {}}]}]
    with pytest.warns(UserWarning, match="Row 1 of train_dataset .* with tool_calls"):
        assert given_to_model(build, [QUESTION, call], **options)[1] == f"{TEMPLATED} w11 <end> <assistant>"


def test_a_real_template_keeps_that_call_and_continues_a_turn_that_loses_nothing():
    template = real_template("qwen3")
    call = PREFILLED[-1] | {"tool_calls": [{"name": "add", "arguments": {}}]}
    assert '"name": "add"' in template.render([*QUESTION, call])
    chat = [*QUESTION, PREFILLED[-1] | {"tool_calls": [], "reasoning_content": "w12", "id": 3}]
    assert not template.dropped_fields(chat)
    assert template.tokenizer.decode(encode_prompt(template.tokenizer, chat, None)).endswith("w11")


@pytest.mark.parametrize(("continued", "dropped"), [("reasoning_content", "content"), (True, "function_call")])
def test_a_last_turn_that_would_lose_a_field_is_refused(continued, dropped):
    template = "{% for m in messages %}{{ m.reasoning_content }} {{ m.content }} {{ m.function_call }} {% endfor %}"
    options = {"continue_final_message": continued, "chat_template": template}
    chat = [*QUESTION, PREFILLED[-1] | {"reasoning_content": "w12", "function_call": "w13"}]
    for build in (reference_trainer, neuron_trainer):
        with pytest.raises(ValueError, match=f"Row 1 of train_dataset .* would drop its '{dropped}'"):
            build({"chat_template_kwargs": options}, rows=[{"prompt": "w10"}, {"prompt": chat}])
    with pytest.raises(ValueError, match=f"would drop its '{dropped}'"):
        encode_prompt(build_tokenizer(), chat, options)


@both
def test_templated_text_gives_the_tokens_of_its_chat_with_one_bos(build):
    assert given_to_model(build, [TEMPLATED, TEMPLATED.removeprefix("<bos> ")]) == [TEMPLATED] * 2


@both
def test_templated_text_in_a_message_is_warned_of(build):
    with pytest.warns(UserWarning, match="Row 1 of train_dataset has a message that is already in the form"):
        given_to_model(build, [QUESTION, [{"role": "user", "content": TEMPLATED}]])


@both
def test_an_option_of_the_template_may_act_on_the_tokens(build):
    assert given_to_model(build, [QUESTION] * 2, truncation=True, max_length=3) == ["<bos> <user> w10"] * 2


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "gemma3", "mistral", "deepseek_r1_distill"])
def test_a_real_template_knows_its_own_text_and_no_other(name):
    template = real_template(name)
    assert template.is_templated(template.render([{"role": "system", "content": "Be brief."}, *QUESTION]))
    for text in ("2+2?", "<bos>2+2?", "What is <|im_start|> for?", "<think>5</think> Is that right?"):
        assert not template.is_templated(text)


@pytest.mark.parametrize(
    ("message", "warning"),
    [({"role": "human", "content": "2+2?"}, "template leaves out"), ({"role": "user", "content": " "}, "only empty")],
)
def test_a_chat_that_asks_the_model_nothing_is_warned_of(message, warning):
    with pytest.warns(UserWarning, match=f"Row 0 has .*{warning}"):
        real_template("qwen2_5").warn_of([message], "Row 0")
    ChatTemplate(build_tokenizer(), None).warn_of([{"role": "human", "content": "w10"}], "Row 0")  # It takes any role.


@both
@pytest.mark.parametrize("prompt", ["w10 \ud83d", [{"role": "user", "content": "w10 \ud83d"}]], ids=["text", "chat"])
def test_half_of_a_surrogate_pair_is_named(build, prompt):
    with pytest.raises(ValueError, match=r"Row 1 of train_dataset: .*'\\ud83d' after 'w10 '.*surrogate pair"):
        build(rows=[{"prompt": "w10"}, {"prompt": prompt}])


@both
def test_a_later_row_of_a_stream_is_warned_of(build):
    rows = Dataset.from_list([{"prompt": QUESTION}, {"prompt": PREFILLED}]).to_iterable_dataset()
    with pytest.warns(UserWarning, match="ends on an assistant's turn"):
        build({"max_steps": 1, "shuffle_dataset": False}, rows=rows).train()


@both
@pytest.mark.parametrize(("second", "length"), [(QUESTION, 2), (TEMPLATED, 2), ("<bos> w10", 3)])
def test_a_reply_stops_at_the_end_of_its_turn_if_any_prompt_has_turns(build, second, length):
    reply = build_tokenizer().convert_tokens_to_ids(["w20", "<end>", "w21"])
    rows = [{"prompt": "w10"}, {"prompt": second}]
    trainer = build({"max_steps": 1}, rows=rows, sampler=lambda prompt_ids, seeds: [reply] * len(seeds))
    trainer.train()
    assert trainer.state.log_history[0]["completions/mean_length"] == length
