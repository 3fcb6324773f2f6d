"""The environment variables by which `grpo-check` tells its workers of the run."""

# Names a folder that the command removes, as a worker that is stopped cannot remove its own.
SCRATCH_VARIABLE = "GRPO_CHECK_SCRATCH"
COMPILER_VARIABLE = "GRPO_CHECK_COMPILER"
CORES_VARIABLE = "GRPO_CHECK_NEURON_CORES"
