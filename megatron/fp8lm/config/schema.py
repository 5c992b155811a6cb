"""What a run is, once its flags are resolved: frozen, plain values under the names of Megatron's flags.

`parse` builds and checks these. The defaults here are those of the flags.
"""

from __future__ import annotations

import typing
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from typing import Any, Literal

from fp8.recipe import Recipe
from megatron.fp8lm.config.batches import BatchSchedule


@dataclass(frozen=True)
class ModelConfig:
    num_layers: int
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int  # equals the heads without --group-query-attention
    kv_channels: int
    ffn_hidden_size: int  # with SwiGLU, the width of gate and of up
    seq_length: int
    max_position_embeddings: int
    position_embedding_type: Literal["learned_absolute", "rope", "yarn", "none"] = "learned_absolute"
    rotary_base: int = 10000
    rotary_percent: float = 1.0
    use_rope_scaling: bool = False  # Llama 3.1's rescaling of the low frequencies
    rope_scaling_factor: float = 8.0
    normalization: Literal["LayerNorm", "RMSNorm"] = "LayerNorm"
    norm_epsilon: float = 1e-5
    apply_layernorm_1p: bool = False
    swiglu: bool = False
    openai_gelu: bool = False  # GPT-2's tanh approximation
    add_bias_linear: bool = True
    add_qkv_bias: bool = False  # a bias on the QKV linear even where add_bias_linear is off
    untie_embeddings_and_output_weights: bool = False
    make_vocab_size_divisible_by: int = 128
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    init_method_std: float = 0.02
    attention_backend: Literal["auto", "flash", "fused", "unfused", "local"] = "auto"
    padded_vocab_size: int | None = None  # embeddings, where a model has more of them than its tokenizer has tokens
    spec: tuple[str, str] | None = None  # the module and the name of a user's own layer
    layer_fusion: bool = True
    every_layer_like: int | None = None  # in the planner's miniatures: the number of the layer that all are built as
    qk_layernorm: bool = False
    qk_layernorm_across_heads: bool = False  # one norm over all queries and one over all keys, as in OLMo 2
    norm_placement: Literal["pre", "post", "both"] = "pre"  # on the inputs of attention and the MLP, or their outputs
    softmax_scale: float | None = None  # None is 1 / sqrt(kv_channels)
    window_size: tuple[int, int] | None = None  # the tokens seen before a query's own, and 0 after it
    window_attn_skip_freq: int | tuple[int, ...] | None = None  # every Nth layer has no window, or those marked 0
    window_rotary_base: int | None = None  # of an unscaled RoPE for the layers with a window
    rotary_seq_len_interpolation_factor: float | None = None
    # The next seven are YaRN's.
    rotary_scaling_factor: float = 1.0
    yarn_original_max_position_embeddings: int = 4096
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_correction_range_round_to_int: bool = True
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    squared_relu: bool = False
    geglu: bool = False
    scale_embeddings: bool = False  # by sqrt(hidden_size)
    z_loss_coeff: float = 0.0
    # Mixtures of experts. A dense model has the defaults of the rest.
    num_experts: int | None = None
    moe_ffn_hidden_size: int | None = None  # set whenever there are experts
    moe_layer_freq: int | tuple[int, ...] = 1  # the first of every N layers has experts, or those marked 1
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_router_topk: int = 2
    moe_router_score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_topk_scaling_factor: float | None = None
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_router_dtype: Literal["fp32", "fp64"] | None = None  # None is the model's
    moe_router_load_balancing_type: tuple[str, ...] = ("aux_loss",)
    moe_aux_loss_coeff: tuple[float, ...] = (0.0,)  # one for each of those
    moe_z_loss_coeff: float | None = None
    moe_router_enable_expert_bias: bool = False
    moe_router_bias_update_rate: float = 1e-3
    moe_input_jitter_eps: float | None = None
    moe_router_force_load_balancing: bool = False
    moe_expert_capacity_factor: float | None = None  # None drops no token
    moe_token_drop_policy: Literal["probs", "position"] = "probs"

    @property
    def uses_rope(self) -> bool:
        return self.position_embedding_type in ("rope", "yarn")

    @property
    def gated(self) -> bool:
        """Whether the MLP's first linear layer has two halves, gate and up."""
        return self.swiglu or self.geglu

    def window_of(self, layer_number: int) -> int | None:
        """The tokens that a query sees in a layer, its own included, or None for all. Layers count from 1."""
        skip = self.window_attn_skip_freq
        slides = skip is None or (layer_number % skip if isinstance(skip, int) else skip[layer_number - 1])
        return self.window_size[0] + 1 if self.window_size is not None and slides else None

    def has_experts(self, layer_number: int) -> bool:
        """Layers count from 1."""
        marks = self.moe_layer_freq
        sparse = (layer_number - 1) % marks == 0 if isinstance(marks, int) else marks[layer_number - 1] == 1
        return self.num_experts is not None and sparse

    def embeddings(self, vocab_size: int) -> int:
        """The rows that are trained and saved. Those that --make-vocab-size-divisible-by adds are neither."""
        return max(vocab_size, self.padded_vocab_size or 0)


@dataclass(frozen=True)
class ParallelConfig:
    world_size: int = 1
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    data_parallel_size: int = 1
    virtual_pipeline_model_parallel_size: int | None = None  # None unless interleaved, and then at least 2
    sequence_parallel: bool = False  # never on at a tensor-parallel size of 1
    use_distributed_optimizer: bool = False
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    ddp_bucket_size: int | None = None  # in parameters
    decoder_first_pipeline_num_layers: int | None = None
    decoder_last_pipeline_num_layers: int | None = None
    distributed_backend: Literal["nccl", "gloo"] | None = None  # None follows the device
    distributed_timeout_minutes: float = 10.0
    context_parallel_size: int = 1
    cp_comm_type: Literal["a2a", "all_gather"] | None = None  # set exactly when `context_parallel_size` is above 1
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    layers_per_chunk: tuple[int, ...] | None = None  # in forward order, where the fields above cannot say it
    expert_model_parallel_size: int = 1
    expert_tensor_parallel_size: int | None = None  # set exactly when the model has experts

    @property
    def expert_ranks(self) -> int:
        """The ranks that together hold one copy of a layer's experts."""
        return self.expert_model_parallel_size * (self.expert_tensor_parallel_size or self.tensor_model_parallel_size)

    @property
    def expert_replicas(self) -> int:
        """As `replicas`, for the experts."""
        return self.world_size // (self.pipeline_model_parallel_size * self.expert_ranks)

    @property
    def replicas(self) -> int:
        """The ranks that hold the same weights. Gradients are reduced, and the optimizer is sharded, over these."""
        return self.data_parallel_size * self.context_parallel_size


@dataclass(frozen=True)
class PrecisionConfig:
    opt_level: str = "O0"
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    recipe: Recipe = field(default_factory=Recipe)  # grad="auto" is left for the trainer to settle
    # FP16 only. With `loss_scale` the scale is constant; without, the other four steer a dynamic one.
    loss_scale: float | None = None
    initial_loss_scale: float = 2.0**32
    min_loss_scale: float = 1.0
    loss_scale_window: int = 1000
    hysteresis: int = 2
    # Layers at each end that keep native weights and GEMMs. Both are 0 without --first-last-layers-bf16.
    num_layers_at_start_in_bf16: int = 0
    num_layers_at_end_in_bf16: int = 0
    # "transformer_engine" builds megatron-core's own layers, as a baseline. Only at O0.
    transformer_impl: Literal["local", "transformer_engine"] = "local"
    # False while the recipe's int8 embeddings are the level's default, which `checkpoint.embeddings` may replace.
    embedding_weight_chosen: bool = field(default=True, compare=False)
    fp4_until_iteration: int | None = None  # the last step with FP4 GEMMs

    def at(self, iteration: int) -> PrecisionConfig:
        """The precision of that step, and of the model as that step leaves it."""
        if self.fp4_until_iteration is None or iteration <= self.fp4_until_iteration:
            return self
        return replace(self, recipe=self.recipe.without_fp4(), fp4_until_iteration=None)


@dataclass(frozen=True)
class OptimizerConfig:
    lr: float
    min_lr: float = 0.0
    decoupled_lr: float | None = None  # for the embedding and the output layer
    decoupled_min_lr: float | None = None  # set whenever decoupled_lr is
    weight_decay: float = 0.01
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_eps: float = 1e-8
    clip_grad: float = 1.0  # 0 turns clipping off
    embedding_weight_decay: bool = True
    apply_wd_to_qk_layernorm: bool = False
    optimizer: Literal["adam", "muon"] = "adam"  # of the layers' matrices; all else is Adam's
    muon_momentum: float = 0.9
    muon_nesterov: bool = False
    muon_split_qkv: bool = True
    muon_split_qkv_per_head: bool = False
    muon_scale_mode: Literal["spectral", "unit_rms_norm", "shape_scaling"] = "spectral"
    muon_extra_scale_factor: float = 1.0
    muon_num_ns_steps: int = 5
    muon_coefficient_type: Literal["simple", "quintic", "polar_express", "deepseekv4"] = "quintic"
    muon_fp32_matmul_prec: Literal["medium", "high", "highest"] = "medium"  # BF16, or else FP32


@dataclass(frozen=True)
class ScheduleConfig:
    """Keyword arguments of megatron.core's `OptimizerParamScheduler`, whose steps are samples."""

    max_lr: float
    min_lr: float
    lr_warmup_steps: int
    lr_decay_steps: int
    start_wd: float
    end_wd: float
    wd_incr_steps: int
    init_lr: float = 0.0
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "linear"
    wd_incr_style: Literal["constant", "linear", "cosine"] = "constant"
    wsd_decay_steps: int | None = None
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"


@dataclass(frozen=True)
class TrainingConfig:
    micro_batch_size: int
    batches: BatchSchedule
    train_iters: int
    train_samples: int  # what train_iters steps consume
    counts_samples: bool = False  # --train-samples set the length, so it holds if a resumed run changes its batch
    samples_in_epochs: int | None = None  # under --epochs: all are read, and empty rows fill the last batch
    seed: int = 1234
    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["uniform", "block"] | None = None  # this and the next are set exactly when "full"
    recompute_num_layers: int | None = None
    eval_iters: int = 100  # batches of `batches.final` samples; 0 turns validation and testing off
    eval_interval: int = 1000
    calculate_per_token_loss: bool = False
    deterministic_mode: bool = False
    manual_gc: bool = False
    manual_gc_interval: int = 0  # 0 collects only around validation
    empty_unused_memory_level: int = 0
    profile: bool = False
    profile_step_start: int = 10
    profile_step_end: int = 12
    profile_ranks: tuple[int, ...] = ()  # empty means all
    use_pytorch_profiler: bool = False  # write a trace, where plain --profile marks a range for Nsight
    dry_run: bool = False
    optimize_for: Literal["memory", "speed"] = "memory"
    divergence_patience: int = 100  # bad steps after which a run has diverged; 0 never judges
    divergence_factor: float = 1.5  # a loss above so many times the run's level is bad
    micro_batch_chosen: bool = True  # false while `micro_batch_size` is a placeholder for `planning.micro_batch`
    nvtx_ranges: bool = False
    iterations_to_skip: tuple[int, ...] = ()  # counted from 1
    moe_layer_recompute: bool = False


@dataclass(frozen=True)
class DataConfig:
    """Paths are as given: prefixes alone, or a weight before each prefix."""

    data_path: tuple[str, ...] = ()
    train_data_path: tuple[str, ...] = ()
    valid_data_path: tuple[str, ...] = ()
    test_data_path: tuple[str, ...] = ()
    split: str | None = None  # "969,30,1"; set with data_path or mock_data, and None with a path for each split
    mock_data: bool = False
    data_cache_path: str | None = None
    mmap_bin_files: bool = True
    num_workers: int = 2
    eod_mask_loss: bool = False
    # `fp8lm sft`: the paths name files of conversations, and a sample is a row of examples.
    instruction_tuning: bool = False
    epochs: int | None = None  # None repeats the examples until the run ends
    chat_template: str | None = None  # "plain" or a file; None takes the tokenizer's, if it has one
    packing: bool = True
    long_examples: Literal["truncate", "drop", "refuse"] = "truncate"
    skip_bad_records: bool = False
    # Documents within a sample. The first two find them by the end-of-document token, the third by the .idx file.
    reset_attention_mask: bool = False
    reset_position_ids: bool = False
    dataloader_inter_document_masking: bool = False
    chat_template_date: str | None = None  # YYYY-MM-DD; None takes the resumed run's, or else today's
    # The files that the paths above were read from, if any.
    data_args_path: str | None = None
    per_split_data_args_path: str | None = None
    dataloader_type: Literal["single", "cyclic"] = "single"
    data_sharding: bool = True  # cyclic only: each data-parallel rank draws from a range of its own
    train_samples: int | None = None  # as the flag gave it, with any last, partial batch
    phase_transition_iterations: tuple[int, ...] = ()  # ascending
    full_validation: bool = False
    multiple_validation_sets: bool = False
    validation_set_names: tuple[str, ...] = ()  # empty numbers them from 0

    @property
    def masks_documents(self) -> bool:
        """Whether attention stays within each document, or each tuning example, of a sample."""
        return self.instruction_tuning or self.dataloader_inter_document_masking or self.reset_attention_mask

    @property
    def restarts_positions(self) -> bool:
        """Whether learned positions start from zero in each of them."""
        return self.instruction_tuning or self.dataloader_inter_document_masking or self.reset_position_ids


@dataclass(frozen=True)
class TokenizerConfig:
    tokenizer_type: Literal[
        "GPT2BPETokenizer",
        "SentencePieceTokenizer",
        "GPTSentencePieceTokenizer",
        "Llama2Tokenizer",
        "HuggingFaceTokenizer",
        "NullTokenizer",
        "SavedTokenizer",
        "TikTokenizer",
    ]
    tokenizer_model: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None
    vocab_size: int | None = None  # NullTokenizer and TikTokenizer only
    # TikTokenizer only. None takes Megatron's default.
    tiktoken_pattern: Literal["v1", "v2"] | None = None
    tiktoken_num_special_tokens: int | None = None
    tiktoken_special_tokens: tuple[str, ...] | None = None


@dataclass(frozen=True)
class CheckpointConfig:
    save: str | None = None
    load: str | None = None
    save_interval: int | None = None  # None saves only at the end and on stopping
    async_save: bool = False
    keep_last_checkpoints: int | None = None  # None keeps all
    finetune: bool = False
    no_load_optim: bool = False
    no_load_rng: bool = False
    no_save_optim: bool = False
    no_save_rng: bool = False
    exit_on_missing_checkpoint: bool = False
    override_opt_param_scheduler: bool = False
    use_checkpoint_opt_param_scheduler: bool = False
    exit_interval: int | None = None
    exit_duration_in_mins: float | None = None
    exit_signal_handler: bool = False
    stop_file: str | None = None
    save_retain_interval: int | None = None  # its multiples are never deleted; alone, it keeps those and the newest
    ckpt_step: int | None = None  # the iteration to load, in place of the newest


@dataclass(frozen=True)
class LoggingConfig:
    log_interval: int = 100
    log_throughput: bool = False
    tensorboard_dir: str | None = None
    log_validation_ppl_to_tensorboard: bool = False
    metrics_file: str | None = None
    health_interval: int = 100  # 0 never measures; a measured step is also logged
    check_for_nan_in_loss_and_grad: bool = True  # whether a skipped step names the first non-finite tensor
    wandb_project: str | None = None
    wandb_exp_name: str | None = None
    wandb_entity: str | None = None
    wandb_save_dir: str | None = None
    timing_log_level: int = 0
    timing_log_option: Literal["max", "minmax", "all"] = "minmax"
    log_timers_to_tensorboard: bool = False
    log_straggler: bool = False
    straggler_minmax_count: int = 1
    log_params_norm: bool = False
    log_max_attention_logit: bool = False
    moe_per_layer_logging: bool = False


@dataclass(frozen=True)
class RunConfig:
    model: ModelConfig
    parallel: ParallelConfig
    precision: PrecisionConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    training: TrainingConfig
    data: DataConfig
    tokenizer: TokenizerConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    notices: tuple[str, ...] = ()  # whole sentences, to print once at start-up

    def to_dict(self) -> dict[str, Any]:
        """Nested dictionaries that `json.dump` accepts."""
        return asdict(self)

    @staticmethod
    def from_dict(values: dict[str, Any]) -> RunConfig:
        """The inverse of `to_dict`, also after a trip through JSON."""
        return _rebuild(RunConfig, values)


def _rebuild(kind: Any, value: Any) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _rebuild(hints.get(name), item) for name, item in value.items()})
    return tuple(_rebuild(None, item) for item in value) if isinstance(value, list | tuple) else value
