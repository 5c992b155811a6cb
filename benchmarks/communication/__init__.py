"""Bytes sent, the error of reductions, and their cost at scale."""
