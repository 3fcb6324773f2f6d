"""verl as a subject."""
