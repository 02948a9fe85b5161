"""Makes profiles from the traces that PyTorch's profiler, Kineto, writes. It needs no torch."""
