"""O3, O4 and the speed setting against O0, at three sizes. The smallest runs on eight ranks, so with every link."""

from __future__ import annotations

from typing import Any, NamedTuple

from benchmarks.comparisons import compare, folder_of, gaps
from benchmarks.loss.plot import plot_gaps
from benchmarks.runs import ROOT, SMALL, STANDARD, corpus_flags, read_run, record
from megatron.fp8lm.config import parse

LEVELS = {"O3": "O3", "O4": "O4", "speed": "speed"}
GOAL_PERCENT = 0.25


class Size(NamedTuple):
    flags: str
    ranks: int = 1


SIZES = {
    "small": Size(
        f"""{SMALL} --train-iters 640 --global-batch-size 64 --micro-batch-size 32 --eval-iters 32 --lr-warmup-iters 25
        --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2
        --use-distributed-optimizer""",
        ranks=8,
    ),
    "medium": Size(STANDARD),
    "large": Size(
        f"{STANDARD} --num-layers 4 --hidden-size 384 --ffn-hidden-size 1024 --num-attention-heads 6 --train-iters 640"
    ),
}


def main() -> None:
    corpus = corpus_flags(__doc__)
    results: dict[str, Any] = {}
    panels = {}
    for name, size in SIZES.items():
        config = parse(f"{corpus} {size.flags}".split(), size.ranks)
        model, available = config.model, 0.9 * (ROOT / f"{config.data.data_path[0]}.bin").stat().st_size / 2
        if config.training.train_samples * model.seq_length > available:
            raise SystemExit(f"the corpus is too short: the {name} model would see its text twice")
        parameters = model.num_layers * model.hidden_size * (4 * model.hidden_size + 2 * model.ffn_hidden_size)
        summary = compare(name, f"{corpus} {size.flags}", LEVELS, ranks=size.ranks)
        traffic = {level: each["wire_bytes"] for level, each in summary["levels"].items()}
        results[name] = {"layer_parameters": parameters, "ranks": size.ranks, **gaps(summary), "wire_bytes": traffic}
        steps = read_run(folder_of(name) / "speed" / "seed-1" / "metrics.jsonl").steps
        training = config.training  # each linear layer casts an input and a gradient, on each tensor-parallel rank
        casts = 8 * model.num_layers * config.parallel.tensor_model_parallel_size * training.train_samples
        repaired = sum(step["scales_repaired"] for step in steps) * training.micro_batch_size
        results[name]["casts_repeated_percent"] = round(100 * repaired / casts, 2)
        links = f", {size.ranks} ranks" * (size.ranks > 1)
        panels[name] = f"{parameters / 1e6:.2f}M layer parameters{links}", summary
    record("loss_sizes", results)
    plot_gaps("loss_sizes", panels, GOAL_PERCENT)


if __name__ == "__main__":
    main()
