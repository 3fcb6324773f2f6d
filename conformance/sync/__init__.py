"""The sync/ scenarios: subject -> relay, which records each call and makes the trouble -> stand-in or real vLLM."""
