"""What both full trainers share: options, data, reward calls, checkpoints, monitoring and the vLLM client."""
