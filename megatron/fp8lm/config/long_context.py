"""The flags of long sequences: context parallelism and document masks."""

from __future__ import annotations

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.schema import DataConfig, ModelConfig

CONTEXT = "context_parallel_size"
DOCUMENT_KEYS = ("reset_attention_mask", "reset_position_ids", "dataloader_inter_document_masking")


def resolve_comm_type(args: Arguments, model: ModelConfig | None, tensor: int) -> str | None:
    """How the context-parallel ranks exchange, or None if there is one. A choice that is made here is announced."""
    ranks = args.get(CONTEXT, 1)
    args.ignore_without(ranks > 1, "one context-parallel rank", "cp_comm_type")
    if ranks == 1 or model is None or not args.readable("cp_comm_type"):
        return None
    asked, *others = dict.fromkeys(args.get("cp_comm_type", (None,)))
    if others:
        args.errors.append(f"{args.show('cp_comm_type')}: all layers exchange in one way, so give one type")
        return None

    heads = model.num_query_groups // tensor
    count = f"{heads} key-value head{'s' * (heads != 1)}{' of a tensor-parallel rank' * (tensor > 1)}"
    shortage = f"{args.show(CONTEXT)} does not divide the {count}" if heads % ranks else None
    chosen = asked if asked in ("a2a", "all_gather") else "all_gather" if shortage else "a2a"
    if chosen == "a2a" and shortage:
        args.errors.append(f"{args.show('cp_comm_type')} divides the heads, but {shortage}: use all_gather")
    elif chosen != asked:
        reason = shortage or f"{args.show(CONTEXT)} divides the {count}"
        replaced = "" if asked is None else f" in place of {asked}, as there is no ring here"
        args.notices.append(f"Context parallelism uses --cp-comm-type {chosen}{replaced}: {reason}.")
    if chosen == "all_gather" and model.attention_backend == "fused":
        args.errors.append("--attention-backend fused is cuDNN's, which cannot take gathered keys: use auto or flash")
    _check_length(args, model.seq_length, ranks, chosen, tensor if args["sequence_parallel"] else 1)
    return chosen


def _check_length(args: Arguments, length: int, ranks: int, comm_type: str, sequence_ranks: int) -> None:
    if comm_type == "all_gather" and length % (2 * ranks):
        args.errors.append(
            f"{args.show('seq_length')} is not a multiple of twice {args.show(CONTEXT)}: with gathered keys and "
            "values, each rank holds an early and a late chunk"
        )
    elif length % (ranks * sequence_ranks):
        also = f" × {sequence_ranks} sequence-parallel ranks" if sequence_ranks > 1 else ""
        args.errors.append(f"{args.show('seq_length')} is not a multiple of {args.show(CONTEXT)}{also}")


def note_document_flags(args: Arguments, model: ModelConfig, data: DataConfig) -> None:
    if data.dataloader_inter_document_masking:
        args.ignore_without(None, "--dataloader-inter-document-masking finds the documents", *DOCUMENT_KEYS[:2])
    elif not data.reset_attention_mask:
        learned = model.position_embedding_type == "learned_absolute"
        args.ignore_without(learned, "as in Megatron, only learned positions read them", "reset_position_ids")
