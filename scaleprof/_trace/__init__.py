"""Makes a profile from PyTorch's traces."""
