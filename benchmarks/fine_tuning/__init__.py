"""Published models: parity, evaluation, instruction tuning and RLHF."""
