"""The two commands. They import what is heavy only once their arguments are known to be good."""
