"""What a long run needs around the core: FSDP, vLLM, offloading and checkpoints."""
