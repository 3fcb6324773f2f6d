"""One module for each topic, which is the first part of a scenario's id."""
