"""The maths of GRPO with static shapes. It shares no code with the reference."""
