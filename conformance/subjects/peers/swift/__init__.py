"""ms-swift as a subject."""
