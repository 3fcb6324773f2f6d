"""The device computations that an accelerator may want its own form of."""
