"""Two torchrun nodes of two ranks each, in separate network namespaces joined by a veth pair. Needs root."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.communication.namespaces import ip, namespace
from benchmarks.runs import ROOT, SMALL, TRAINER, corpus_flags, read_run, record, train

FLAGS = "--opt-level O3 --use-distributed-optimizer --micro-batch-size 8 --train-iters 32 --lr-warmup-iters 4"


def main() -> None:
    flags = f"{corpus_flags(__doc__)} {SMALL} {FLAGS}"
    with namespace("a") as first, namespace("b") as second, tempfile.TemporaryDirectory() as folder:
        ip(f"link add veth netns {first} type veth peer name veth netns {second}")
        metrics, log, nodes = Path(folder, "metrics.jsonl"), Path(folder, "log"), []
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "veth"}
        for index, name in enumerate((first, second)):
            ip(f"-n {name} address add 10.0.0.{index + 1}/24 dev veth")
            ip(f"-n {name} link set veth up")
        with log.open("w") as output:
            for index, name in enumerate((first, second)):
                torchrun = (
                    f"-m torch.distributed.run --nnodes 2 --node-rank {index} --nproc-per-node 2 --master-addr 10.0.0.1"
                )
                command = ["ip", "netns", "exec", name, sys.executable, *torchrun.split(), *TRAINER, *flags.split()]
                nodes.append(
                    subprocess.Popen(
                        [*command, "--metrics-file", str(metrics)], stdout=output, cwd=ROOT, env=environment
                    )
                )
            if [node.wait() for node in nodes] != [0, 0]:
                raise SystemExit(log.read_text())
        run, alone = read_run(metrics), train(flags)
        results = {
            "reduced_in_two_hops": "two hops" in log.read_text(),
            "valid_loss": {"two nodes": run.valid_loss, "one process": alone.valid_loss},
            "gap_percent": run.gap(alone),
        }
    record("two_nodes", results)


if __name__ == "__main__":
    main()
