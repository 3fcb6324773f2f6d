from .offloading import temporary_bytes  # noqa: F401  # Former name
