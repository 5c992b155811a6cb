"""lm-evaluation-harness, asking our model. Every rank runs the harness whole, and the ranks share its requests."""

from __future__ import annotations

import contextlib
import difflib
import functools
import io
import logging
import os
import random
import sys
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any
from unittest import mock

import numpy as np
from lm_eval import evaluator
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager

from megatron.fp8lm.errors import UserError, first_line
from megatron.fp8lm.evaluation import task_files
from megatron.fp8lm.evaluation.table import Results
from megatron.fp8lm.inference.model import SavedModel
from megatron.fp8lm.inference.sampling import NO_CACHE, Sampling, generate
from megatron.fp8lm.inference.scoring import score, start_token, windows

_BOTH = ("hellaswag", "lambada_openai", "boolq", "piqa", "arc_easy", "arc_challenge", "openbookqa")
# The harness's own `logiqa` loads its data by a script, which the datasets library no longer runs.
PAPERS = MappingProxyType({"fp8-lm": (*_BOTH, "copa", "winogrande"), "fp4": (*_BOTH, "agieval_logiqa_en", "sciq")})
_BOOTSTRAPS = 1000
_NEW_TOKENS = 256  # the harness's default


class _Model(TemplateLM):
    def __init__(self, model: SavedModel, batch_tokens: int) -> None:
        super().__init__()
        self._model, self._batch_tokens = model, batch_tokens

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.eod

    @property
    def prefix_token_id(self) -> int:
        return start_token(self._model.tokenizer)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> list[int]:
        tokenizer = self._model.tokenizer
        if add_special_tokens is False:
            return tokenizer.encode_verbatim(string)
        return tokenizer.encode_prompt(string)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **unused: Any) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        return [(likelihood, greedy) for likelihood, greedy in score(self._model, pairs, self._batch_tokens)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        length, start = self._model.config.model.seq_length, self.prefix_token_id
        encode = functools.partial(self.tok_encode, add_special_tokens=False)
        documents = [windows(encode(request.args[0]), start, length, length) for request in requests]
        scores = iter(score(self._model, [window for parts in documents for window in parts], self._batch_tokens))
        return [sum(next(scores).log_likelihood for _ in parts) for parts in documents]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        if not self._model.can_cache and self._model.topology.rank == 0:
            print(f"note: {NO_CACHE}", file=sys.stderr)
        return [self._answer(seed, *request.args) for seed, request in enumerate(requests)]

    def _answer(self, seed: int, context: str, options: dict[str, Any]) -> str:
        until = options.get("until") or []
        until = [until] if isinstance(until, str) else [end for end in until if end]
        temperature = options.get("temperature", 1.0) if options.get("do_sample") else 0.0
        count = options.get("max_gen_toks", options.get("max_new_tokens", _NEW_TOKENS))
        sampling = Sampling(count, temperature, options.get("top_k"), options.get("top_p", 1.0), seed)
        text = ""
        for piece in generate(self._model, self.tok_encode(context), sampling, self._model.tokenizer.stop_tokens()):
            text += piece
            if ends := [text.index(end) for end in until if end in text]:
                return text[: min(ends)]
        return text


def _no_bar(items: Any, **unused: Any) -> Any:
    return items


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """No advice about the harness's own flags, no bars from every rank, and no forks of a process that holds a GPU."""
    logger = logging.getLogger("lm_eval.api.task")
    with (
        mock.patch.object(logger, "disabled", True),
        mock.patch("lm_eval.api.task.tqdm", _no_bar),
        mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"),
    ):
        yield


def _seed() -> None:
    """Some tasks shuffle their choices, and must do so alike on every rank. These are the harness's own seeds."""
    random.seed(0)
    np.random.seed(1234)


class Harness:
    """Making it loads the tasks, and so finds any mistake in them before there is a model."""

    def __init__(self, names: Sequence[str], files: Sequence[str], include_path: str | None) -> None:
        if include_path is not None and not os.path.isdir(include_path):
            raise UserError(f"--include-path {include_path} is not a directory")
        words = [word for name in names for word in name.split(",") if word]
        names = list(dict.fromkeys(task for word in words for task in PAPERS.get(word, (word,))))
        local = [task_files.definition(path) for path in files]
        labels = [*names, *(described["task"] for described in local)]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise UserError(f"two tasks are named {twice[0]}: leave one out, or rename its file")

        manager = TaskManager(include_path=include_path, include_defaults=bool(names))
        for name in names:
            if name not in manager.all_tasks:
                close = difflib.get_close_matches(name, [*PAPERS, *manager.all_tasks], n=1)
                advice = f"did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists them"
                raise UserError(f"--tasks {name} is unknown: {'use --task-files' if os.path.isfile(name) else advice}")
        self._tasks: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}, "group_map": {}}
        wanted: list[Any] = [*names, *local]
        with _quiet():
            for label, task in zip(labels, wanted, strict=True):
                self._add(manager, label, task)

    def _add(self, manager: Any, label: str, task: str | dict[str, Any]) -> None:
        _seed()
        try:
            loaded = manager.load([task])
        except Exception as error:  # from the Hub's client, the datasets library or the task's own code
            advice = "; without the Hub, use --task-files" if isinstance(task, str) else ""
            raise UserError(f"the task {label} did not load: {first_line(error)}{advice}") from error
        for name, leaf in loaded["tasks"].items():
            if getattr(leaf, "UNSAFE_CODE", False):
                raise UserError(f"the task {name} runs what the model writes: export the model and use lm-eval itself")
            if leaf.get_config("num_fewshot") is None:
                leaf.set_config("num_fewshot", 0)
        for part, held in self._tasks.items():
            held.update(loaded.get(part, {}))

    def measure(self, model: SavedModel, limit: int | None, batch_tokens: int) -> Results:
        _seed()
        for task in self._tasks["tasks"].values():
            task.set_fewshot_seed(1234)  # a task that has examples in its prompt gets the same in each precision
        with _quiet(), mock.patch("tqdm.tqdm", _no_bar), contextlib.redirect_stdout(io.StringIO()):  # of its bootstrap
            found = evaluator.evaluate(
                _Model(model, batch_tokens), self._tasks, limit, bootstrap_iters=_BOOTSTRAPS, log_samples=False
            )
        results: Results = {}
        for task, figures in found["results"].items():
            metrics = {
                key.removesuffix(",none"): float(v)
                for key, v in figures.items()
                if "," in key and not isinstance(v, str)
            }
            counted = {"items": found["n-samples"][task]["effective"]} if task in found["n-samples"] else {}
            results[task] = counted | metrics
        return results
