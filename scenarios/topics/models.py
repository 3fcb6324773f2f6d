"""Models and adapters as users load them."""

from ..generated.catalogue import named

SCENARIOS = [
    named("models/default-attention", "The attention that transformers chooses gives the same.", "attention=default"),
    named("models/router-loss", "A mixture of experts adds its routers' balancing loss.", "router_loss=option"),
    named("models/new-adapter", "A peft_config is applied as it is given.", "adapter=new"),
    named("models/activated-lora", "Activated LoRA is switched on from its invocation tokens.", "adapter=activated"),
    named(
        "models/pissa-reference", "With PiSSA, the reference policy is still the checkpoint.", "adapter=pissa,kl=0.2"
    ),
    named(
        "models/merged-reference",
        "The reference policy is the model as it was passed in, and not as it is on disk.",
        "adapter=merged,kl=0.2",
    ),
]
