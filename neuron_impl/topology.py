"""How a run is laid out over devices, from the config and the launcher alone. This touches no device."""

from dataclasses import dataclass

from grpo_runtime.launch import data_parallel_size, process_count, wants_fsdp

from .options import NeuronOptions


@dataclass(frozen=True)
class Topology:
    processes: int = 1
    spmd_devices: int = 1  # Of one process
    tensor_size: int = 1  # The tensor-parallel size
    fsdp: bool = False
    zero1: bool = False

    @property
    def data_size(self) -> int:
        """The data-parallel size, over processes or over SPMD's devices."""
        return self.processes * self.spmd_devices // self.tensor_size

    @property
    def is_spmd(self) -> bool:
        return self.spmd_devices > 1

    @property
    def splits_weights(self) -> bool:
        return self.fsdp or self.tensor_size > 1

    def __str__(self) -> str:
        style = "FSDP" if self.fsdp else "replicas with ZeRO-1" if self.zero1 else "replicas"
        axes = {style: self.data_size, "tensor parallelism": self.tensor_size}
        used = " x ".join(f"{name} over {size}" for name, size in axes.items() if size > 1) or "one device"
        return used + (", by SPMD" if self.is_spmd else "")


def topology_of(config: NeuronOptions) -> Topology:
    processes, spmd_devices = process_count(), config.spmd_devices or 1
    if spmd_devices > 1 and processes > 1:
        raise ValueError(f"spmd_devices drives every device from one process, and {processes} were started. Start one.")
    dp_size = data_parallel_size(processes * spmd_devices, config.tensor_parallel_size)
    if config.zero1 and (wants_fsdp(config) or config.tensor_parallel_size > 1 or spmd_devices > 1):
        raise ValueError("zero1 is for plain replicas, one in each process. FSDP shards the optimizer already.")
    fsdp, zero1 = wants_fsdp(config) and dp_size > 1, config.zero1 and dp_size > 1
    return Topology(processes, spmd_devices, config.tensor_parallel_size, fsdp, zero1)
