"""`fp8lm sft`: the pretraining loop on packed conversations, with a loss on the answers alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from megatron.fp8lm.config.flags import help_text
from megatron.fp8lm.environment import world_size
from megatron.fp8lm.sft.flags import SFT, parse_tuning
from megatron.fp8lm.stopping import StopConditions


def main(argv: Sequence[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print(help_text(SFT))
        return
    config = parse_tuning(argv, world_size())
    with StopConditions(config.checkpoint) as stop:  # it may fork, so it comes before anything can open CUDA
        from megatron.fp8lm.checkpoint.embeddings import with_saved_embeddings
        from megatron.fp8lm.mcore_compat import import_core
        from megatron.fp8lm.sft.datasets import prepare
        from megatron.fp8lm.sft.template_date import TemplateDate

        date = TemplateDate(config, config.data.chat_template_date)
        prepared = prepare(config, date)
        config = parse_tuning(argv, world_size(), [len(rows) for rows in prepared.splits])
        config = replace(config, notices=(*config.notices, *prepared.notices))
        import_core()
        from megatron.fp8lm.planning.micro_batch import for_this_machine

        config = for_this_machine(with_saved_embeddings(config), prepared.tokenizer.vocab_size)
        if config.training.dry_run:
            from megatron.fp8lm.training.dry_run import dry_run

            dry_run(config, prepared.tokenizer, prepared.datasets(config))
        else:
            from megatron.fp8lm.training.loop import run

            run(config, prepared.tokenizer, stop, prepared.datasets(config))
