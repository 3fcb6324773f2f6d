"""The device computations that an accelerator may replace with a kernel."""
