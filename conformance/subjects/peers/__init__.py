"""Other people's trainers as subjects. Each has a `shims` module, with all that is replaced so that a CPU can run it."""
