"""One check for each kind of scenario."""
