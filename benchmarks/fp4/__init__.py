"""FP4's values, fidelity, cost and ablations."""
