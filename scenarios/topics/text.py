"""Text as users have it: a byte-level BPE tokenizer, and chats."""

from ..generated.catalogue import named

SCENARIOS = [
    named(
        "text/sampled-tokens",
        "The tokens that were sampled are trained on, however their text would be tokenised. Rewards get that text.",
        "plain",
    ),
    named("text/system", "A system message reaches the template, which writes its own otherwise.", "prompts=system"),
    named("text/history", "A reply that came with the prompt is read, and is not trained on.", "prompts=history"),
    named("text/tool-calls", "A message's other fields, such as tool_calls, reach the template.", "prompts=tools"),
    named(
        "text/template-options",
        "chat_template_kwargs, such as enable_thinking=False, reach the template.",
        "template_options=no-thinking",
    ),
    named(
        "text/response-template",
        "With a response_template, a reward gets a reply's reasoning and its answer apart.",
        "thinking=special,parsing=template",
    ),
    named(
        "text/padded-vocabulary",
        "Log-probs are over all the model's logits, also where the tokenizer has fewer tokens.",
        "vocabulary=padded",
    ),
    named(
        "text/reward-model",
        "A reward model scores each prompt and completion at its last token, and not at padding.",
        "second_reward=model",
    ),
]
