"""Megatron's features that fp8-lm lacks. A flag that turns one on is refused, with what it would have done.

A flag in `config.flags` takes precedence over its entry here, so implementing one needs no edit in this package. Once
a feature's switch is implemented, its remaining options are refused whenever it is on.
"""

from types import MappingProxyType

from megatron.fp8lm.config.flags import FLAGS, RENAMED
from megatron.fp8lm.config.megatron_only import architecture, experts, running, training

OF_THE_MODEL = (*architecture.FEATURES, *experts.FEATURES)
FEATURES = (*OF_THE_MODEL, *training.FEATURES, *running.FEATURES)
# By name, each flag that is not implemented, and its feature.
MEGATRON_ONLY = MappingProxyType(
    {
        flag.name: (flag, feature)
        for feature in FEATURES
        for flag in (*feature.switch_flags, *feature.option_flags)
        if flag.name not in FLAGS and flag.name not in RENAMED
    }
)
# By (name, value), the features that one value of an implemented flag turns on.
BY_VALUE = MappingProxyType({pair: feature for feature in FEATURES for pair in feature.switch_values})
