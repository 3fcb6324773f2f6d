"""The installed reference's core, run in fp64."""
