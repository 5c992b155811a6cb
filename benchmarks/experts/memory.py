"""Bytes an expert parameter, from the peak resident memory of real runs with fewer and with more layers.

The layers' attention is kept tiny, and what it takes is counted against the experts.
"""

from __future__ import annotations

from benchmarks.footprint.memory import LEVELS, per_layer
from benchmarks.runs import record

HIDDEN, INNER, EXPERTS = 1024, 512, 16
SHAPE = f"""
    --hidden-size {HIDDEN} --num-attention-heads 1 --kv-channels 16 --swiglu --disable-bias-linear
    --num-experts {EXPERTS} --moe-ffn-hidden-size {INNER} --seq-length 4 --micro-batch-size 1 --global-batch-size 2
"""


def main() -> None:
    parameters = 3 * HIDDEN * INNER * EXPERTS
    found = {level: round(per_layer(f"{SHAPE} {LEVELS[level]}", 1, 5) / parameters, 3) for level in ("O0", "O4")}
    record("experts_memory", {"bytes_an_expert_parameter": found})


if __name__ == "__main__":
    main()
