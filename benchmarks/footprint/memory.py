"""Bytes a layer parameter and bytes of saved activations, from the peak resident memory of real runs.

Each figure is a difference between runs, which cancels the interpreter, the embedding and temporaries.
"""

from __future__ import annotations

from benchmarks.runs import STANDARD, SYNTHETIC, record, train
from fp8.recipe import ONE_BYTE_MICRO_BATCHES

BASE = f"{STANDARD} {SYNTHETIC} --train-iters 2 --lr-warmup-iters 0 --num-attention-heads 8"
# Large blocks go straight back to the system when freed, so resident memory follows what is alive.
EXACT = {"MALLOC_MMAP_THRESHOLD_": "16384"}
LEVELS = {
    "O0": "",
    "O2": "--opt-level O2",
    "O4": "--opt-level O4",
    "O4 without residual": "--opt-level O4 --no-master-residual",
    "O4 with BF16 sums": "--opt-level O4 --main-grads-dtype bf16",
}
ARCHITECTURES = {
    "GPT": "--ffn-hidden-size 2048",
    "Llama": "--ffn-hidden-size 1408 --swiglu --normalization RMSNorm --disable-bias-linear",
}


def per_layer(flags: str, shallow: int, deep: int) -> float:
    low, high = (train(f"{BASE} {flags} --num-layers {n}", malloc=EXACT).steps[-1] for n in (shallow, deep))
    return float(high["peak_memory_bytes"] - low["peak_memory_bytes"]) / (deep - shallow)


def state(level: str) -> float:
    """With four tokens a micro-batch, so that activations do not count."""
    hidden = 2048
    shape = f"--hidden-size {hidden} --ffn-hidden-size {4 * hidden} --seq-length 4 --micro-batch-size 1"
    return round(per_layer(f"{shape} --global-batch-size 2 {level}", 1, 4) / (12 * hidden**2 + 13 * hidden), 3)


def activations(flags: str) -> float:
    """For each token and layer, in units of the hidden size: how a layer's memory grows with the micro-batch."""
    hidden, length = 512, 64
    shape = f"--hidden-size {hidden} --seq-length {length} --train-iters 1 {flags}"
    few, many = (per_layer(f"{shape} --micro-batch-size {n} --global-batch-size {2 * n}", 2, 5) for n in (8, 24))
    return round((many - few) / (16 * length * hidden), 2)


def main() -> None:
    saved = {
        name: {level: activations(f"{flags} {LEVELS[level]}") for level in ("O0", "O4")}
        for name, flags in ARCHITECTURES.items()
    }
    results = {
        "bytes_a_layer_parameter": {name: state(flags) for name, flags in LEVELS.items()},
        "one_byte_sums_up_to_micro_batches": ONE_BYTE_MICRO_BATCHES,
        "saved_bytes_a_token_and_hidden_unit": saved,
        "saved_O4_over_O0": {name: round(each["O4"] / each["O0"], 3) for name, each in saved.items()},
    }
    record("memory", results)


if __name__ == "__main__":
    main()
