"""A checkpoint's model with no training state, on any tensor, pipeline, expert and data parallelism."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fp8.conversion.summary import describe_product
from fp8.parameter.state import Storage
from fp8.parameter.tensors import Weight, empty_parameter
from fp8.qtensor import QTensor
from fp8.quantization import store
from megatron.fp8lm.checkpoint import Checkpoint, checkpoints_in
from megatron.fp8lm.checkpoint.compatibility import check_settings, check_weights
from megatron.fp8lm.checkpoint.ranks import Ranks
from megatron.fp8lm.checkpoint.state import local_values
from megatron.fp8lm.checkpoint.takeover import overtaken_notices
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.inference.kv_cache import PROBE_LENGTH, KVCache, suits_cache
from megatron.fp8lm.model.build import Outline, channel_over, declare_model, dtype_of
from megatron.fp8lm.model.head import CHUNK_LOGITS
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS
from megatron.fp8lm.parallel.pipeline import StageCommunicator
from megatron.fp8lm.parallel.topology import Topology
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.training.process import check_devices
from megatron.fp8lm.training.trainer import resolve_recipe


def open_checkpoint(config: RunConfig, tokenizer: Tokenizer, topology: Topology) -> tuple[Checkpoint, list[str]]:
    """The newest in --load, or --ckpt-step's, on all ranks, with a notice for each setting that the flags change.

    A damaged one is an error: results from an earlier one would pass for the newest's.
    """
    ranks = Ranks(topology.control)
    path = ranks.first(lambda: checkpoints_in(Path(str(config.checkpoint.load)), config.checkpoint.ckpt_step)[0])
    checkpoint = ranks.each(lambda: Checkpoint(path))
    notices = check_settings(checkpoint, config.model, tokenizer) + overtaken_notices(path)
    return checkpoint, [
        notice for notice in notices if "moe_expert_capacity_factor" not in notice
    ]  # which is announced


def stored_name(name: str, outline: Outline) -> str:
    tied = not outline.context.model.untie_embeddings_and_output_weights
    return WORD_EMBEDDINGS if tied and name == "output_layer.weight" else name


def check_fit(checkpoint: Checkpoint, outline: Outline, topology: Topology) -> dict[str, tuple[int, ...]]:
    """Collective. Refuse a checkpoint that does not hold just this model. Rank 0 gets the whole model's shapes."""
    ranks = Ranks(topology.control)
    own = {stored_name(name, outline): declared.partition.shape for name, *_, declared in outline.sites}
    shapes = {name: shape for part in ranks.gather(own) for name, shape in part.items()}
    ranks.first(lambda: check_weights(checkpoint, shapes))
    return shapes


class SavedModel:
    """Weights are stored and multiplied as in training. Every rank of a replica must make the same calls.

    Where replicas share experts, all of them must call `hidden` equally often.
    """

    def __init__(self, checkpoint: Checkpoint, config: RunConfig, tokenizer: Tokenizer, topology: Topology) -> None:
        self.config, self.tokenizer, self.topology = config, tokenizer, topology
        self.recipe, self.notices = resolve_recipe(config, topology.device)
        check_devices(self.recipe, topology, experts=config.model.num_experts is not None)
        self._outline = outline = declare_model(config, self.recipe, tokenizer.vocab_size, topology)
        check_fit(checkpoint, outline, topology)
        Ranks(topology.control).each(lambda: self._load(checkpoint))
        (self._chunk,) = outline.chunks
        self._chunk.eval()
        channel = channel_over(topology.pipeline, self.recipe.pipeline_link)
        self._stages = StageCommunicator(channel, outline.core, topology.device)

    @torch.no_grad()
    def _load(self, checkpoint: Checkpoint) -> None:
        device = self.topology.device
        for name, module, attribute, declared in self._outline.sites:
            dtype = dtype_of(declared, self._outline.context)
            blocks = Storage.of(self.recipe, declared.kind, dtype).weight
            read = checkpoint.values if blocks is None else checkpoint.multiplied
            values = local_values(partial(read, stored_name(name, self._outline)), declared.partition, device)
            parameter: nn.Parameter = empty_parameter(declared.partition.local_shape, dtype, device, blocks)
            if isinstance(parameter, Weight):
                store(QTensor(values), parameter.stored)
            else:
                parameter.copy_(values.view(parameter.shape))
            setattr(module, attribute, parameter.requires_grad_(False))

    def describe(self) -> str:
        recipe, dtype = self.recipe, self.config.precision.dtype
        layers = (module for module in self._chunk.decoder.modules() if hasattr(module, "product"))
        gemms = " or ".join(sorted({describe_product(layer.product, self.topology.device) for layer in layers}))
        text = f"activations {dtype}, weights {recipe.weight}, embeddings {recipe.embedding_weight}, GEMMs {gemms}"
        notes = "".join(f"\nnote: {notice}" for notice in self.notices)
        return text.replace("native", dtype).replace("the model's dtype", dtype) + notes

    @cached_property
    def can_cache(self) -> bool:
        """Collective. A user's own layer is tried out, as it may mix tokens in a way that the cache does not hold."""
        model, context = self.config.model, self._outline.context
        if model.spec is None:
            return True
        if model.seq_length < PROBE_LENGTH:
            return False
        return Ranks(self.topology.control).all(
            suits_cache(self._chunk, model.hidden_size, context.dtype, context.device)
        )

    def new_cache(self) -> KVCache:
        return KVCache(self._chunk)

    @torch.no_grad()
    def hidden(self, tokens: torch.Tensor, cache: KVCache | None = None) -> torch.Tensor | None:
        """[batch, sequence] ids to [batch, sequence, hidden] on the last pipeline stage, and to None on the others.

        With a `cache`, the tokens follow those that it has seen, and are added to it.
        """
        if not self._chunk.pre_process:
            shape = tokens.shape[1], tokens.shape[0], self.config.model.hidden_size
            self._chunk.set_input_tensor(self._stages.take_over(shape))
        with contextlib.nullcontext() if cache is None else cache.extending(tokens.shape[1]):
            hidden = self._chunk(tokens.to(self.topology.device))
        if self._chunk.post_process:
            return hidden.transpose(0, 1)
        self._stages.pass_on(hidden)
        return None

    @torch.no_grad()
    def logits(self, hidden: torch.Tensor) -> Iterator[torch.Tensor]:
        """For [tokens, hidden], the whole vocabulary's logits, some tokens at a time.

        They are summed in FP32 and stay so: rounded to BF16, the best few would often tie.
        """
        vocabulary, link = self._outline.context.vocabulary(), self.topology.tensor
        for rows in hidden.split(max(1, CHUNK_LOGITS // vocabulary.shape[0])):
            logits = self._chunk.output_layer.logits(rows.float().contiguous(), self._chunk.output_weight)
            if link.size > 1:
                own = F.pad(logits, (0, vocabulary.local_shape[0] - logits.shape[1])).contiguous()
                every = [torch.empty_like(own) for _ in range(link.size)]
                dist.all_gather(every, own, link.group)
                logits = torch.cat(every, 1)[:, : vocabulary.shape[0]]
            yield logits
