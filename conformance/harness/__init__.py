"""Running the catalogue under pytest."""
