class BadInput(ValueError):
    """A mistake in a command's arguments or files, which needs a message and no traceback."""
