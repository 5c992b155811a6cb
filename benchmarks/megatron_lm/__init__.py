"""Megatron-LM's own training loop on a CPU, as the oracle for our losses and for checkpoints in both directions."""
