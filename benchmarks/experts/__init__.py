"""Mixtures of experts: parity with Megatron-LM, loss, memory and traffic."""
