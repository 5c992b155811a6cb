"""The time of kernels, layers, steps and readers."""
