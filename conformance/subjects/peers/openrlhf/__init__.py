"""OpenRLHF as a subject."""
