"""`fp8lm import-hf` and `fp8lm export-hf`. Both run on a CPU and hold a part of the model at a time."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.flags import DIRECTORY, NAME, POSITIVE, SIZE, Command, Flag, help_text
from megatron.fp8lm.config.values import Choice, Text
from megatron.fp8lm.environment import require_extra, require_one_process
from megatron.fp8lm.inference.flags import LOAD, STEP, STOCK_GROUP, resolve_inference

_IMPORT = (
    Flag("--model", Text("NAME|DIR"), "on the Hugging Face Hub, or saved by Transformers"),
    Flag("--save", DIRECTORY, "where the checkpoint goes"),
    Flag("--revision", NAME, "a branch, tag or commit on the Hub (main)"),
    Flag("--tokenizer-model", Text("NAME|DIR"), "for a model that comes without its tokenizer"),
)
_EXPORT = (
    LOAD,
    STEP,
    Flag("--output", DIRECTORY, "new or empty"),
    Flag(
        "--format",
        Choice(("transformers", "megatron-core", "megatron-lm")),
        "what will load it (transformers); megatron-lm is the whole run, with its optimizer, for Megatron-LM's --load",
    ),
    Flag("--megatron-adam", Choice(("fused", "torch")), "the Adam that Megatron-LM will use (as it would choose here)"),
    Flag(
        "--megatron-expert-optimizer",
        Choice(("separate", "shared")),
        "separate if Megatron-LM will use expert parallelism (as it last did, or else as the run did)",
    ),
    Flag("--dtype", Choice(("bf16", "fp16", "fp32", "fp8")), "of the weights (the run's); fp8 is for serving"),
    Flag("--shard-gigabytes", POSITIVE, "the size of a safetensors file, which is held in memory (2)"),
    Flag("--seq-length", SIZE, "stands for --max-position-embeddings where that is neither given nor recorded"),
)
_FOR_MEGATRON_LM = ("megatron_adam", "megatron_expert_optimizer")
IMPORT = Command(
    "import-hf", "Make a checkpoint from a model of a family in docs/hugging-face.md.", (("model", _IMPORT),)
)
EXPORT = Command("export-hf", "Write a checkpoint's weights for another library.", (("export", _EXPORT), STOCK_GROUP))


def import_main(argv: Sequence[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print(help_text(IMPORT))
        return
    args = Arguments(argv, IMPORT)
    args.require("model", "save")
    args.raise_errors()
    require_one_process("import-hf")
    require_extra("hf", "import-hf", "safetensors")
    from megatron.fp8lm.convert.importing import import_model

    import_model(args["model"], Path(args["save"]), args["revision"], args["tokenizer_model"])


def export_main(argv: Sequence[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print(help_text(EXPORT))
        return
    args = Arguments(argv, EXPORT)
    require_one_process("export-hf")
    args.require("output")
    if args["format"] == "megatron-lm":
        _export_run(args)
        return
    args.refuse_without(None, "--format megatron-lm", *_FOR_MEGATRON_LM)
    stock = args["format"] == "megatron-core"
    args.refuse_without(not stock, "--format transformers", "shard_gigabytes")
    args.refuse_without(not stock or args["dtype"] != "fp8", "--format transformers", "dtype")
    args.take({"distributed_backend": "gloo"})
    config = resolve_inference(args, 1)
    if not stock:
        require_extra("hf", "export-hf", "safetensors", "transformers")
    if args["dtype"] == "fp8":
        require_extra("hf", "export-hf --dtype fp8", "accelerate")  # Transformers loads FP8 only with it
    from megatron.fp8lm.mcore_compat import import_core

    import_core()
    from megatron.fp8lm.convert.exporting import export_model

    shard_bytes = int(args.get("shard_gigabytes", 2) * 1e9)
    export_model(config, Path(args["output"]), args.get("dtype", config.precision.dtype), stock, shard_bytes)


def _export_run(args: Arguments) -> None:
    args.require("load")
    taken = ("load", "ckpt_step", "output", "format", "dtype", *_FOR_MEGATRON_LM)
    args.refuse_without(None, "another --format", *(key for key in args.given if key not in taken))
    if args["dtype"] not in (None, "bf16", "fp16", "fp32"):
        args.errors.append(f"{args.show('dtype')} needs --format transformers")
    args.raise_errors()
    from megatron.fp8lm.mcore_compat import import_core

    import_core()
    from megatron.fp8lm.convert.megatron_run import export_run

    export_run(
        Path(args["load"]),
        args["ckpt_step"],
        Path(args["output"]),
        args["dtype"],
        *(args[key] for key in _FOR_MEGATRON_LM),
    )
