"""The settings that users bring from Megatron-LM's and MS-AMP's example scripts."""

import pytest

from tests.fp8lm.command_lines import refusal, resolved

GPT2_DATA = "--data-path wiki_text_document --vocab-file vocab.json --merge-file merges.txt --split 949,50,1"
GPT3_175B = f"""{GPT2_DATA} --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048
    --max-position-embeddings 2048 --attention-backend auto --tensor-model-parallel-size 8
    --pipeline-model-parallel-size 16 --fp16 --micro-batch-size 1 --train-iters 500000 --lr 6.0e-5 --min-lr 6.0e-6
    --lr-decay-style cosine --lr-decay-iters 430000 --lr-warmup-fraction .001 --adam-beta1 0.9 --adam-beta2 0.95
    --weight-decay 0.1 --clip-grad 1.0 --init-method-std 0.006 --save out --load out --save-interval 10000
    --eval-interval 1000 --eval-iters 10 --log-interval 100 --tensorboard-dir logs"""
LLAMA3_8B = """--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --kv-channels 128
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --apply-layernorm-1p
    --disable-bias-linear --untie-embeddings-and-output-weights --position-embedding-type rope --rotary-base 1000000
    --rotary-percent 1.0 --seq-length 8192 --max-position-embeddings 8192 --attention-backend fused --use-mcore-models
    --bf16 --fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max --fp8-param-gather
    --grad-reduce-in-bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --sequence-parallel
    --tensor-model-parallel-size 1 --context-parallel-size 1 --micro-batch-size 1 --global-batch-size 128
    --train-samples 1953125000 --lr-decay-samples 1949218748 --lr-warmup-samples 3906252 --lr 0.00015 --min-lr 0.00001
    --decoupled-lr 5.0e-4 --decoupled-min-lr 4.5e-5 --cross-entropy-loss-fusion --calculate-per-token-loss --manual-gc
    --empty-unused-memory-level 1 --exit-duration-in-mins 235 --vocab-size 128256 --split "'99,1,0'" --num-workers 1
    --data-cache-path cache --no-create-attention-mask-in-dataloader --no-mmap-bin-files --log-throughput --profile
    --profile-step-start 4 --profile-step-end 6 --ckpt-format torch_dist --distributed-timeout-minutes 60"""
MSAMP_13B = f"""{GPT2_DATA} --data-impl mmap --num-layers 40 --hidden-size 5120 --num-attention-heads 40
    --seq-length 2048 --tensor-model-parallel-size 2 --sequence-parallel --distributed-backend nccl --seed 43 --bf16
    --no-query-key-layer-scaling --use-flash-attn --no-gradient-accumulation-fusion --use-distributed-optimizer
    --optimizer adam --micro-batch-size 1 --global-batch-size 1280 --train-samples 146484375 --lr 2.0e-4
    --lr-warmup-samples 4096000 --attention-dropout 0.0 --hidden-dropout 0.0 --save-interval 2000"""


@pytest.mark.parametrize(
    "batches",
    ["--global-batch-size 1536 --rampup-batch-size 16 16 5859375", "--step-batch-size-schedule '0:16 2.4B:1536'"],
)
def test_gpt3_175b(batches):
    config = resolved(batches, 1024, GPT3_175B)
    assert (config.parallel.data_parallel_size, config.precision.dtype) == (8, "fp16")
    assert (config.training.batches.size_at(0), config.training.batches.largest) == (16, 1536)
    assert config.tokenizer.tokenizer_type == "GPT2BPETokenizer"


@pytest.mark.parametrize(
    ("data", "without_effect"),
    [
        ("--mock-data --tokenizer-type NullTokenizer --tiktoken-pattern v2", "--tiktoken-pattern v2"),
        ("--data-path web --tokenizer-type HuggingFaceTokenizer --tokenizer-model llama", "--vocab-size 128256"),
    ],
)
def test_llama3_8b_in_fp8(data, without_effect):
    config = resolved(data, 8, LLAMA3_8B)
    recipe = config.precision.recipe
    assert (recipe.product, recipe.scaling, recipe.amax_history_len) == ("hybrid", "delayed", 1024)
    assert (recipe.weight, recipe.grad, recipe.grad_link, recipe.master) == ("e4m3", "bf16", "bf16", "fp32")
    assert (config.data.split, config.training.train_iters) == ("99,1,0", 1953125000 // 128)
    assert not config.parallel.sequence_parallel
    assert "delayed" in config.notices[0]
    assert without_effect in config.notices[1]


def test_msamp_13b():
    engine = "--fp8-hybrid --transformer-impl transformer_engine"
    config = resolved(f"{engine} --msamp", 8, MSAMP_13B)
    assert (config.precision.opt_level, config.precision.recipe.product) == ("O3", "hybrid")
    assert "overridden" in config.notices[0]
    assert "--save-interval 2000 (no --save" in config.notices[-1]
    assert "--fp8-format" in refusal(engine, 8, MSAMP_13B)
