"""Every measure in each precision, one model in memory at a time."""

from __future__ import annotations

import gc
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fp8.recipe import Recipe
from megatron.fp8lm.checkpoint.ranks import Ranks
from megatron.fp8lm.config.schema import PrecisionConfig, RunConfig
from megatron.fp8lm.data.atomic_file import AtomicFile
from megatron.fp8lm.data.input_files import expand_paths, match_paths
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.evaluation.perplexity import Corpus, answer_corpus, text_corpus
from megatron.fp8lm.evaluation.table import Results, format_table
from megatron.fp8lm.inference.flags import BF16
from megatron.fp8lm.inference.model import SavedModel, open_checkpoint
from megatron.fp8lm.metrics.reporter import check_writable
from megatron.fp8lm.overwriting import refuse_overwriting, run_inputs
from megatron.fp8lm.parallel.topology import join
from megatron.fp8lm.sft.template import ChatTemplate, with_template
from megatron.fp8lm.sft.template_date import TemplateDate
from megatron.fp8lm.tokenizer import Tokenizer, build_tokenizer

VERSION = 1  # of the file that --output names


@dataclass(frozen=True)
class Measures:
    text: tuple[str, ...] = ()
    stride: int | None = None
    conversations: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    task_files: tuple[str, ...] = ()
    include_path: str | None = None
    limit: int | None = None
    batch_tokens: int = 4096
    no_baseline: bool = False
    output: str | None = None
    chat_template_date: str | None = None


def label(precision: PrecisionConfig) -> str:
    """A column's heading. It is BF16 only for what computes as the baseline does."""
    recipe = precision.recipe
    level = precision.opt_level if recipe == Recipe.for_level(precision.opt_level) else f"{precision.opt_level}*"
    if recipe.fp4 != "off":
        return f"FP4 ({recipe.fp4})"
    parts = (recipe.product, recipe.weight, recipe.embedding_weight, recipe.tensor_link, recipe.pipeline_link)
    return precision.dtype.upper() if set(parts) == {"native"} else f"FP8 ({level})"


def compare(config: RunConfig, measures: Measures) -> None:
    tokenizer = build_tokenizer(config.tokenizer)
    date = TemplateDate(config, measures.chat_template_date)
    corpora = _corpora(measures, tokenizer, config.model.seq_length, date)
    precisions = {label(config.precision): config.precision}
    if not measures.no_baseline:
        precisions.setdefault(label(BF16), BF16)

    with join(config) as topology:
        ranks = Ranks(topology.control)

        def say(text: str) -> None:
            if topology.rank == 0:
                print(text, file=sys.stderr, flush=True)

        ranks.first(lambda: _check_output(config, measures))
        checkpoint, notices = open_checkpoint(config, tokenizer, topology)
        for notice in (*config.notices, *notices, *(notice for corpus in corpora for notice in corpus.notices)):
            say(f"note: {notice}")
        harness = None
        if measures.tasks or measures.task_files:
            from megatron.fp8lm.evaluation.harness import Harness

            files = expand_paths(measures.task_files, "--task-files")
            harness = ranks.each(lambda: Harness(measures.tasks, files, measures.include_path))

        results: dict[str, Results] = {}
        formats = {}
        for name, precision in precisions.items():
            model = SavedModel(checkpoint, replace(config, precision=precision), tokenizer, topology)
            formats[name] = model.describe()
            say(f"{checkpoint.directory} in {name}: {formats[name]}")
            results[name] = {corpus.path: corpus.measure(model, measures.batch_tokens) for corpus in corpora}
            if harness is not None:
                results[name] |= harness.measure(model, measures.limit, measures.batch_tokens)
            del model
            gc.collect()
        if topology.rank == 0:
            print(format_table(results), flush=True)
            run = {"checkpoint": str(checkpoint.directory), "seq_length": config.model.seq_length}
            _write(measures.output, {"version": VERSION, **run, "precisions": formats, "results": results})


def _corpora(measures: Measures, tokenizer: Tokenizer, length: int, date: TemplateDate) -> list[Corpus]:
    texts, stride = match_paths(measures.text, "--text"), measures.stride or length
    corpora = [text_corpus(path, tokenizer, length, stride, measures.limit) for path in texts]
    if measures.conversations:
        template = ChatTemplate(with_template(tokenizer, None, date)[0])
        paths = match_paths(measures.conversations, "--conversations")
        corpora += [answer_corpus(path, template, length, measures.limit) for path in paths]
    return corpora


def _inputs(config: RunConfig, measures: Measures) -> Iterator[str | Path]:
    yield from expand_paths(measures.text, "--text")
    yield from expand_paths(measures.conversations, "--conversations")
    yield from expand_paths(measures.task_files, "--task-files")
    if measures.include_path:
        yield from (path for path in Path(measures.include_path).rglob("*") if path.suffix in (".yaml", ".yml", ".py"))
    yield from run_inputs(config)


def _check_output(config: RunConfig, measures: Measures) -> None:
    output = measures.output
    try:
        if output is not None:
            check_writable(Path(output), is_directory=False)
    except OSError as error:
        raise UserError(f"--output {output} cannot be written: {error}") from None
    refuse_overwriting(f"--output {output}", output, _inputs(config, measures))


def _write(output: str | None, content: dict[str, object]) -> None:
    if output is None:
        return
    try:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        with AtomicFile(Path(output)) as file:
            file.stream.write(json.dumps(content, indent=1).encode() + b"\n")
            file.commit()
    except OSError as error:
        raise UserError(f"--output {output} cannot be written: {error.strerror}") from error
