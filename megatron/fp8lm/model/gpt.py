"""One pipeline chunk of the model: megatron-core's `GPTModel` and block around our layers, embedding and head."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.mcore_compat import transformer_config
from megatron.fp8lm.model.attention import Rotary
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.embedding import Embedding
from megatron.fp8lm.model.head import Head
from megatron.fp8lm.model.norm import Norm
from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.model.spec import layer_class


def core_config(config: RunConfig, dtype: torch.dtype, **more: Any) -> Any:
    """What megatron-core's block and schedules read. Our layers take the rest from their `Context`.

    `sequence_parallel` stays off: all it would do there is switch random generators, which the layers do themselves.
    """
    model, parallel, training = config.model, config.parallel, config.training
    full = training.recompute_granularity == "full"
    fields = {
        "num_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "kv_channels": model.kv_channels,
        "pipeline_model_parallel_size": parallel.pipeline_model_parallel_size,
        "virtual_pipeline_model_parallel_size": parallel.virtual_pipeline_model_parallel_size,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "deallocate_pipeline_outputs": True,
        "calculate_per_token_loss": training.calculate_per_token_loss,
        "recompute_granularity": "full" if full else None,
        "recompute_method": training.recompute_method,
        "recompute_num_layers": training.recompute_num_layers,
    }
    if parallel.layers_per_chunk is None:  # otherwise only `GPT` knows which layers a chunk has
        fields |= {
            "num_layers_in_first_pipeline_stage": parallel.decoder_first_pipeline_num_layers,
            "num_layers_in_last_pipeline_stage": parallel.decoder_last_pipeline_num_layers,
            "account_for_embedding_in_pipeline_split": parallel.account_for_embedding_in_pipeline_split,
            "account_for_loss_in_pipeline_split": parallel.account_for_loss_in_pipeline_split,
        }
    return transformer_config(**fields | more)


class GPT(GPTModel):
    def __init__(
        self,
        core: Any,
        context: Context,
        rotary: Rotary | None,
        groups: Any,
        vp_stage: int | None,
        held: range | None = None,
    ) -> None:
        """`held` is this chunk's layers. Without it they are those that megatron-core would give it."""
        stage, stages = groups.pp.rank(), groups.pp.size()
        if held is None:
            first = get_transformer_layer_offset(core, vp_stage, stage)
            held = range(first, first + get_num_layers_to_build(core, vp_stage, stage))
        self.first_layer = held.start
        arguments = {"context": context, "rotary": rotary, "offset": self.first_layer}
        layer = ModuleSpec(layer_class(context.model), params=arguments)
        layers = TransformerBlockSubmodules([layer] * len(held))
        tied = not context.model.untie_embeddings_and_output_weights
        # The layer spec does not reach the two ends, so every chunk is built as a middle one and given ours.
        super().__init__(
            core,
            layers,
            context.vocab_size,
            context.model.max_position_embeddings,
            pre_process=False,
            post_process=False,
            share_embeddings_and_output_weights=tied,
            position_embedding_type="none",
            pg_collection=groups,
            vp_stage=vp_stage,
        )
        last_chunk = vp_stage is None or vp_stage == core.virtual_pipeline_model_parallel_size - 1
        self.pre_process = self.decoder.pre_process = stage == 0 and not vp_stage
        self.post_process = self.decoder.post_process = stage == stages - 1 and last_chunk
        if self.pre_process:
            self.embedding = Embedding(context)
            self._modules = {"embedding": self.embedding, "decoder": self.decoder}  # parameters in forward order
        if self.post_process:
            self.decoder.final_layernorm = Norm(context.model)
            self.output_layer = Head(context, own_weight=not (tied and self.pre_process))

    def set_is_first_microbatch(self) -> None:
        """The block decides, because Transformer Engine's has a config of its own."""
        self.decoder.set_is_first_microbatch()

    @property
    def output_weight(self) -> torch.Tensor:
        own = self.output_layer.weight
        return self.embedding.word_embeddings.weight if own is None else own

    def forward(
        self,
        tokens: torch.Tensor | None,
        labels: torch.Tensor | None = None,
        loss_mask: torch.Tensor | None = None,
        packing: Packing | None = None,
        *,
        loss_grad: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The summed loss on the last chunk, if there are labels; otherwise the hidden states.

        `loss_grad` is as `Head.forward` takes it.
        """
        packed = {} if packing is None or not packing.masked else {"packed_seq_params": packing}
        embedded = self.embedding(tokens, packing) if self.pre_process else None
        hidden = self.decoder(hidden_states=embedded, attention_mask=None, **packed)
        del embedded
        if not self.post_process or labels is None:
            return hidden
        return self.output_layer(hidden, self.output_weight, labels, loss_mask, loss_grad=loss_grad)
