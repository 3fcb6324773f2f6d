"""The policy: loading, its forward pass over packed rows, and saving."""
