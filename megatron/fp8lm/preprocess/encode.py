"""Tokenise records in worker processes, and return the results in input order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import numpy as np

from megatron.fp8lm.data.input_files import Fault
from megatron.fp8lm.data.records import Record, record_texts
from megatron.fp8lm.data.token_files import token_dtype
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer, tokenizer_from_files

_CHUNK_CHARACTERS = 1 << 18
_RECORD_OVERHEAD = 64  # so that a chunk of tiny or faulty records is bounded too

Chunk = list[Record | Fault]


@dataclass(frozen=True)
class EncodedChunk:
    """For each JSON key, the tokens of the good records back to back, and each record's count."""

    tokens: list[np.ndarray]
    lengths: list[np.ndarray]
    faults: list[Fault]


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    keys: tuple[str, ...]
    append_eod: bool

    def encode(self, chunk: Chunk) -> EncodedChunk:
        tokens: list[list[int]] = [[] for _ in self.keys]
        lengths: list[list[int]] = [[] for _ in self.keys]
        faults = []
        for record in chunk:
            documents = record if isinstance(record, Fault) else self._documents(record)
            if isinstance(documents, Fault):
                faults.append(documents)
                continue
            for key, ids in enumerate(documents):
                tokens[key] += ids
                lengths[key].append(len(ids))
        dtype = token_dtype(self.tokenizer.vocab_size)
        return EncodedChunk([np.array(t, dtype) for t in tokens], [np.array(n, np.int32) for n in lengths], faults)

    def _documents(self, record: Record) -> list[list[int]] | Fault:
        texts = record_texts(record, self.keys)
        if isinstance(texts, Fault):
            return texts
        try:
            documents = [self.tokenizer.encode(text) if text else [] for text in texts]
        except UserError as error:
            return Fault(record.path, record.line, str(error))
        return [[*ids, self.tokenizer.eod] if ids and self.append_eod else ids for ids in documents]


def encode_records(
    records: Iterable[Record | Fault], encoder: Encoder, workers: int
) -> Generator[EncodedChunk, None, None]:
    """At most two chunks a worker are in flight, so memory does not grow with the input."""
    if workers == 1:
        yield from map(encoder.encode, _chunks(records))
        return
    # Spawned, because the caller may hold threads that a fork would copy in mid-lock.
    pool = ProcessPoolExecutor(
        workers,
        multiprocessing.get_context("spawn"),
        initializer=_Worker.start,
        initargs=(encoder.tokenizer.files(), encoder.keys, encoder.append_eod),
    )
    pending: deque[Future[EncodedChunk]] = deque()
    try:
        for chunk in _chunks(records):
            pending.append(pool.submit(_Worker.encode, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UserError("a worker process died, perhaps for lack of memory; try fewer --workers") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _chunks(records: Iterable[Record | Fault]) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    for record in records:
        chunk.append(record)
        size += _RECORD_OVERHEAD + (len(record.content) if isinstance(record, Record) else 0)
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class _Worker:
    """What a worker process keeps between chunks."""

    encoder: Encoder

    @classmethod
    def start(cls, tokenizer_files: dict[str, bytes], keys: tuple[str, ...], append_eod: bool) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
        threading.Thread(target=cls._exit_with_parent, daemon=True).start()
        cls.encoder = Encoder(tokenizer_from_files(tokenizer_files), keys, append_eod)

    @classmethod
    def encode(cls, chunk: Chunk) -> EncodedChunk:
        return cls.encoder.encode(chunk)

    @staticmethod
    def _exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)
