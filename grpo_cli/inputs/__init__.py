"""What a user gives grpo-train: options, a dataset and reward functions, checked before the model is loaded."""
