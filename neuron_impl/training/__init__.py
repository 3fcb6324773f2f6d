"""From trajectories to an optimizer step."""
