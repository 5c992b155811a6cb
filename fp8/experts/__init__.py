"""Mixtures of experts: tokens go to their experts, through two linear layers each, and back.

From the bottom up: `groups` (tokens sorted by expert), `gemms` (a stack of experts' GEMMs), `exchange` (tokens between
ranks) and `function` (the two passes). Choosing the experts is the caller's job.
"""

from fp8.experts.exchange import ExpertLinks
from fp8.experts.function import ExpertSteps, routed_experts
from fp8.experts.gemms import ExpertLinear, grouped_obstacle

__all__ = ["ExpertLinear", "ExpertLinks", "ExpertSteps", "grouped_obstacle", "routed_experts"]
