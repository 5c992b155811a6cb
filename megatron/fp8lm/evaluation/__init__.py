"""`fp8lm eval`: perplexity and zero-shot tasks, in the precision that a model was trained in and in BF16."""

from __future__ import annotations

from collections.abc import Sequence

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.flags import DIRECTORY, PATH, SIZE, Command, Flag, help_text
from megatron.fp8lm.config.values import Text
from megatron.fp8lm.environment import require_extra, world_size
from megatron.fp8lm.inference.flags import LOAD, RUNNING_GROUPS, STOCK_GROUP, resolve_inference
from megatron.fp8lm.sft.flags import DATE

_OWN = (
    LOAD,
    Flag("--text", PATH, 'perplexity of each file: plain text, or JSON Lines with "text"', count="many"),
    Flag("--stride", SIZE, "tokens scored in each window of --text; fewer get more context (--seq-length)"),
    Flag("--conversations", PATH, "perplexity of the answers in files that `fp8lm sft` reads", count="many"),
    DATE,
    Flag("--tasks", Text("NAME"), "lm-evaluation-harness's, or the papers' sets: fp8-lm, fp4", count="many"),
    Flag("--task-files", PATH, "tasks in local JSON Lines files", count="many"),
    Flag("--include-path", DIRECTORY, "more task definitions for --tasks, in the harness's YAML"),
    Flag("--limit", SIZE, "only the first items, conversations or windows of each"),
    Flag("--batch-tokens", SIZE, "in one forward pass (4096)"),
    Flag("--no-baseline", None, "leave out the pass in BF16"),
    Flag("--output", PATH, "also write the results here, as JSON"),
)
EVAL = Command("eval", "Measure a model, alone or under torchrun.", (("measures", _OWN), *RUNNING_GROUPS, STOCK_GROUP))


def main(argv: Sequence[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print(help_text(EVAL))
        return
    args = Arguments(argv, EVAL)
    measures = ("text", "conversations", "tasks", "task_files")
    if not any(args[key] for key in measures) and args.readable(*measures):
        args.errors.append("name something to measure: --text, --conversations, --tasks or --task-files")
    args.refuse_without(args["text"], "--text", "stride")
    args.refuse_without(args["conversations"], "--conversations", "chat_template_date")
    args.refuse_without(args["tasks"], "--tasks", "include_path")
    config = resolve_inference(args, world_size())
    args.refuse_without(args.get("stride", 1) <= config.model.seq_length, "to be at most --seq-length", "stride")
    args.raise_errors()
    if args["tasks"] or args["task_files"]:
        require_extra("eval", "running tasks", "lm_eval")
    from megatron.fp8lm.mcore_compat import import_core

    import_core()
    from megatron.fp8lm.evaluation.comparison import Measures, compare

    compare(config, Measures(**args.values_for(Measures)))
