"""The files of a Transformers model, in a directory or on the Hub. None of them can run code."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from megatron.fp8lm.environment import require_extra
from megatron.fp8lm.errors import UserError, first_line
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.tokenizer.base import read_tokenizer_file
from megatron.fp8lm.tokenizer.gpt2 import load_gpt2
from megatron.fp8lm.tokenizer.hugging_face import (
    DEFINITION_FILE,
    HuggingFaceTokenizer,
    could_be_hub_name,
    declared_settings,
    load_definition,
    parse_json_object,
)
from megatron.fp8lm.tokenizer.sentence_piece import MODEL_FILE, SentencePieceTokenizer

WEIGHTS_FILE, INDEX_SUFFIX = "model.safetensors", ".index.json"
_PICKLED_WEIGHTS = "pytorch_model.bin"
# These can add tokens, put one before each text, and choose the one that ends it.
_TOKENIZER_CHANGES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class Published:
    """Files on the Hub are fetched as they are asked for, so an unsupported model costs only its config."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision, self._local = name, revision, Path(name).is_dir()
        if not self._local and (Path(name).exists() or not could_be_hub_name(name)):
            raise UserError(f"{name} is neither a directory nor a name on the Hugging Face Hub")
        if self._local and revision is not None:
            raise UserError(f"--revision applies to the Hub, and {name} is a directory")

    def find(self, file: str) -> Path | None:
        if self._local:
            return path if (path := Path(self.name, file)).is_file() else None
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._revision))
        except Exception as error:  # The HTTP client, and with it the exception types, changes between releases.
            # A mirror answers with a bare 404. Offline, a file that was never cached counts as absent too.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            absent = status == 404 or huggingface_hub.constants.HF_HUB_OFFLINE
            if isinstance(error, EntryNotFoundError) and (absent or not isinstance(error, LocalEntryNotFoundError)):
                return None
            raise UserError(
                f"{self.name} is not a directory, and the Hub did not supply its {file}: {first_line(error)}"
            ) from error
        return path

    def json(self, file: str) -> dict[str, Any] | None:
        path = self.find(file)
        return None if path is None else parse_json_object(read_tokenizer_file(path), path)

    def tokenizer(self, embeddings: int | None = None) -> Tokenizer:
        if definition := self.find(DEFINITION_FILE):
            return load_definition(definition, self.find, embeddings)
        model, vocabulary, merges = map(self.find, (MODEL_FILE, "vocab.json", "merges.txt"))
        if not (model or (vocabulary and merges)):
            raise UserError(f"{self.name} holds no tokenizer: name a model that has it with --tokenizer-model")
        tokenizer: Tokenizer
        if any(map(self.find, _TOKENIZER_CHANGES)):
            tokenizer = self._as_transformers_builds_it()
        elif model:
            tokenizer = SentencePieceTokenizer(read_tokenizer_file(model), str(model))
        else:
            tokenizer = load_gpt2(str(vocabulary), str(merges))
        return tokenizer.with_settings(**declared_settings(self.find))

    def _as_transformers_builds_it(self) -> Tokenizer:
        require_extra("hf", f"a tokenizer without a {DEFINITION_FILE}", "transformers")
        from transformers import AutoTokenizer

        try:
            built = AutoTokenizer.from_pretrained(self.name, revision=self._revision, trust_remote_code=False)
            definition = json.loads(built.backend_tokenizer.to_str())
        except Exception as error:  # each of its tokenizer classes raises its own
            raise UserError(
                f"{self.name} has no {DEFINITION_FILE}, and Transformers could not make one ({first_line(error)}): "
                "name a model that has it with --tokenizer-model"
            ) from error
        return HuggingFaceTokenizer(definition, built.eos_token, self.name)

    def weight_files(self) -> list[Path]:
        for name in (WEIGHTS_FILE, _PICKLED_WEIGHTS):
            if whole := self.find(name):
                return [whole]
            if (index := self.json(name + INDEX_SUFFIX)) is not None:
                if not isinstance(shards := index.get("weight_map"), dict):
                    raise UserError(f"{self.name}: {name}{INDEX_SUFFIX} has no weight_map")
                return [self._shard(file) for file in sorted(set(map(str, shards.values())))]
        raise UserError(f"{self.name} holds neither {WEIGHTS_FILE} nor {_PICKLED_WEIGHTS}")

    def _shard(self, file: str) -> Path:
        if Path(file).name != file or (path := self.find(file)) is None:
            raise UserError(f"{self.name} lacks {file}, which its index names")
        return path


class Weights:
    """Tensors by name, mapped from their files. One file is open at a time, so that read pages do not pile up."""

    def __init__(self, files: list[Path]) -> None:
        self._open: tuple[Path, dict[str, torch.Tensor]] | None = None
        self._files: dict[str, Path] = {}
        self.notices: list[str] = []
        self.kinds: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        for path in files:
            for name, tensor in self._tensors(path).items():
                self._files[name], self.kinds[name] = path, (tuple(tensor.shape), tensor.dtype)

    def read(self, name: str) -> torch.Tensor:
        return self._tensors(self._files[name])[name]

    def _tensors(self, path: Path) -> dict[str, torch.Tensor]:
        if self._open is None or self._open[0] != path:
            self._open = path, _map_safetensors(path) if path.suffix == ".safetensors" else _map_pickle(path)
        return self._open[1]


def _map_safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut short or is not a safetensors file ({error}): download it again") from error


def _map_pickle(path: Path) -> dict[str, torch.Tensor]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except MemoryError:
        raise
    except Exception:  # the unpickler and the zip reader raise many kinds
        state = None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise UserError(f"{path} is damaged, or holds more than plain tensors")
    return state
