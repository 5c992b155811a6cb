"""Megatron's own checkpoint format, torch_dist: its index, recorded flags, optimizer layouts and training progress."""
