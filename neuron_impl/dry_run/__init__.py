"""The memory and the graphs of a run, from a model's config alone."""
