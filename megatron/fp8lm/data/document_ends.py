"""Whether token files have the end-of-document token, without which the flags that look for it do nothing."""

from __future__ import annotations

from collections.abc import Collection

from megatron.fp8lm.config.schema import DataConfig
from megatron.fp8lm.data.token_files import TokenFiles


def missing_end_warnings(data: DataConfig, files: Collection[TokenFiles], eod: int) -> list[str]:
    """No error, as Megatron trains on such files too, and a blend may hold some on purpose."""
    by_token = not data.dataloader_inter_document_masking
    wanted = {
        "--reset-attention-mask": by_token and data.reset_attention_mask,
        "--reset-position-ids": by_token and data.reset_position_ids,
        "--eod-mask-loss": data.eod_mask_loss,
    }
    flags = [flag for flag, is_on in wanted.items() if is_on]
    lacking = [each.prefix for each in files if flags and each.sequences > 1 and not each.shows_token(eod)]
    if not lacking:
        return []
    where = f"{lacking[0]}.bin" + (f" and {len(lacking) - 1:,} more of the files" if len(lacking) > 1 else "")
    fix = "Preprocess with --append-eod and this tokenizer"
    if flags != ["--eod-mask-loss"]:
        fix += ", or find documents by the .idx with --dataloader-inter-document-masking"
    return [
        f"Warning: the documents of {where} do not end in the end-of-document token ({eod}), "
        f"so {' and '.join(flags)} cannot find them. {fix}."
    ]
