"""From prompts to rewarded trajectories, on the host."""
