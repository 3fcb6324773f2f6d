"""Other people's trainers as subjects. Each has its shims in one module."""
