"""Mixtures of experts: the router, what balances it, and the experts themselves. docs/experts.md describes them."""
