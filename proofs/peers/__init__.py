"""A subclass of each of the other trainers, with a planted fault. Where `record` works, the file is also a script."""
