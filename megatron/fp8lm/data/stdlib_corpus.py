"""A corpus that needs no download: the prose and the source of Python's own standard library."""

import ast
import contextlib
import itertools
import json
import random
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron.fp8lm.data.atomic_file import AtomicFile

# Short documents, so that a split of a few percent still holds both prose and source.
_DOCUMENT_CHARACTERS = 4000
_LEAST_PROSE_CHARACTERS = 200
# Tests, generated tables, and whatever was installed later.
_LEFT_OUT = frozenset({"test", "tests", "idle_test", "encodings", "pydoc_data", "site-packages", "dist-packages"})


def write(path: str | Path, max_bytes: int, packages: Sequence[Path] = ()) -> int:
    """Write at most `max_bytes` of JSON Lines with the key "text", and return the number of documents.

    Prose and source get equal shares until the prose runs out. One Python installation always gives the same bytes.
    For more text, the source in the folders `packages` is mixed into its own.
    """
    prose, source = _documents(_prose()), _documents(_modules(packages))
    streams = [(0, prose), (0, source)]
    documents = size = 0
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with AtomicFile(Path(path)) as file:
        while streams:
            streams.sort(key=lambda stream: stream[0])
            written, texts = streams.pop(0)
            text = next(texts, None)
            if text is None:
                continue
            line = (json.dumps({"text": text}) + "\n").encode()
            if size + len(line) <= max_bytes:
                file.stream.write(line)
                documents, size = documents + 1, size + len(line)
                streams.append((written + len(line), texts))
        if documents == 0:
            raise ValueError(f"no document of the standard library fits in {max_bytes} bytes")
        file.commit()
    return documents


def write_conversations(path: Path, count: int) -> int:
    """Write up to `count` `messages` records that ask what a function does, and answer from its docstring."""
    records = list(itertools.islice(_conversations(), count))
    with AtomicFile(path) as file:
        file.stream.write("".join(json.dumps({"messages": record}) + "\n" for record in records).encode())
        file.commit()
    return len(records)


def _conversations() -> Iterator[list[dict[str, str]]]:
    for tree in _syntax_trees():
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                answer = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
                if 0 < len(answer) < _LEAST_PROSE_CHARACTERS and answer.isascii():
                    question = f"What does Python's {node.name}() do?"
                    yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _syntax_trees() -> Iterator[ast.Module]:
    for source in _modules():
        with contextlib.suppress(SyntaxError, ValueError):
            yield ast.parse(source)


def _modules(packages: Sequence[Path] = ()) -> Iterator[str]:
    """The source of each module, in a fixed shuffle so that a small corpus is not all one package."""
    root = Path(sysconfig.get_path("stdlib"))
    entries = [entry for entry in sorted(root.iterdir()) if entry.name not in _LEFT_OUT]
    paths = [path for entry in entries for path in ([entry] if entry.is_file() else sorted(entry.rglob("*.py")))]
    # Modules named _sysconfigdata describe the machine that built Python.
    paths = [
        path
        for path in paths
        if path.suffix == ".py" and _LEFT_OUT.isdisjoint(path.relative_to(root).parts) and "sysconfig" not in path.name
    ]
    paths += [path for package in packages for path in sorted(package.rglob("*.py"))]
    random.Random(0).shuffle(paths)
    for path in paths:
        try:
            yield path.read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError):
            continue


def _prose() -> Iterator[str]:
    """The language reference that `help()` shows, then each module's docstrings."""
    from pydoc_data.topics import topics

    yield from (topics[name] for name in sorted(topics))
    for tree in _syntax_trees():
        owners = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
        docstrings = (ast.get_docstring(node) or "" for node in ast.walk(tree) if isinstance(node, owners))
        kept = [text for text in docstrings if len(text) >= _LEAST_PROSE_CHARACTERS and _is_encodable(text)]
        yield "\n\n".join(kept)


def _is_encodable(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)


def _documents(texts: Iterator[str]) -> Iterator[str]:
    """Cut at blank lines, dropping repeats: the language reference has some sections under several topics."""
    seen: set[str] = set()
    for text in texts:
        document = ""
        for paragraph in text.split("\n\n"):
            if paragraph in seen and len(paragraph) >= _LEAST_PROSE_CHARACTERS:
                continue
            seen.add(paragraph)
            if document and len(document) + len(paragraph) > _DOCUMENT_CHARACTERS:
                yield document
                document = ""
            document += paragraph + "\n\n"
        if document.strip():
            yield document
