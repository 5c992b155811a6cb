import pytest
import torch

from megatron.fp8lm.config.pipeline import chunk_layers
from megatron.fp8lm.mcore_compat import import_core
from tests.fp8lm.command_lines import refusal, resolved

TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
CHUNK, CHUNKS = "--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank"
EMBEDDING, LOSS = "--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"
LAYOUT = "--pipeline-model-parallel-layout"


def test_data_parallelism_takes_the_remaining_ranks():
    assert resolved(f"{TP} 2 {PP} 2", world_size=12).parallel.data_parallel_size == 3


def test_a_dry_run_takes_its_ranks_from_gpus_or_else_the_fewest_that_fit():
    assert resolved(f"{TP} 2 --dry-run --gpus 64").parallel.data_parallel_size == 32
    assert resolved(f"{TP} 2 {PP} 4 --dry-run").parallel.world_size == 8


@pytest.mark.parametrize(
    ("flags", "stages"),
    [(f"{CHUNK} 1", 4), (f"{CHUNK} 4", None), (f"{CHUNKS} 2", 2), (f"{FIRST} 2 {CHUNKS} 2", 2), (f"{FIRST} 3", None)],
)
def test_virtual_stages(flags, stages):
    assert resolved(f"{PP} 2 --global-batch-size 4 {flags}", 2).parallel.virtual_pipeline_model_parallel_size == stages


def chunks_of(flags, stages):
    config = resolved(f"{PP} {stages} --global-batch-size 24 {flags}", stages)
    return config, chunk_layers(config.model.num_layers, config.parallel)


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        (f"{CHUNK} 2", 2),
        (f"{EMBEDDING}", 3),
        (f"{LOSS} {CHUNK} 1", 3),
        (f"{EMBEDDING} {LOSS} --num-layers 22 {CHUNKS} 3", 4),
        (f"{FIRST} 2 {LAST} 4 --num-layers 18 {CHUNKS} 2", 4),
        (f"{LAST} 2 {CHUNK} 3", 2),
    ],
)
def test_layers_are_dealt_out_as_megatron_core_does(flags, stages):
    import_core()
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    from megatron.fp8lm.model.gpt import core_config

    config, chunks = chunks_of(flags, stages)
    core = core_config(config, torch.float32)
    for index, chunk in enumerate(chunks):
        place = core, index // stages if len(chunks) > stages else None, index % stages
        assert (chunk.start, len(chunk)) == (get_transformer_layer_offset(*place), get_num_layers_to_build(*place))


@pytest.mark.parametrize(
    ("flags", "stages", "sizes"),
    [
        (f"{FIRST} 3 {LAST} 5 {CHUNKS} 2", 2, [1, 3, 2, 2]),
        (f"{FIRST} 1 {LAST} 3 {CHUNK} 2", 3, [0, 2, 2, 1, 2, 1]),
        (f"{LAYOUT} E|(t*2|)*2,t*4L", 2, [0, 2, 2, 4]),
    ],
)
def test_uneven_chunks_are_shortest_beside_the_embedding_and_the_loss(flags, stages, sizes):
    assert list(map(len, chunks_of(flags, stages)[1])) == sizes


@pytest.mark.parametrize(
    ("flags", "world_size", "expected"),
    [
        (f"{TP} 2 {PP} 2", 6, "needs a multiple of 4 ranks, and this run has 6"),
        (f"{TP} 8", 8, f"--num-attention-heads 4 is not a multiple of {TP} 8"),
        (f"{TP} 4 --group-query-attention --num-query-groups 2", 4, "--num-query-groups 2 is not a multiple"),
        (f"{TP} 2 --sequence-parallel --seq-length 33", 2, "--seq-length 33 is not a multiple"),
        (f"{TP} 2 --ffn-hidden-size 65", 2, "--ffn-hidden-size 65 is not a multiple"),
        (f"{PP} 3", 3, "--num-layers 8 does not divide evenly"),
        (f"{PP} 2 {FIRST} 3 {LAST} 3", 2, f"less {FIRST} 3 less {LAST} 3"),
        (f"{PP} 2 {FIRST} 8", 2, "does not divide evenly"),
        (f"{PP} 2 {CHUNK} 3", 2, "4 layers are not a multiple"),
        (f"{PP} 2 {FIRST} 2 {CHUNK} 1", 2, "6 chunks, and one has only 2 layers"),
        (f"{PP} 2 {EMBEDDING}", 2, f"--num-layers 8 and one for {EMBEDDING} does not divide"),
        (f"{PP} 3 {EMBEDDING} {LAST} 2", 3, "exclude each other"),
        (f"{PP} 2 {LAYOUT} Et*4|t*3L", 2, "has 7 layers"),
        (f"{PP} 2 {LAYOUT} Et*4|tt|ttL", 2, "3 chunks"),
        (f"{PP} 2 {LAYOUT} Et*4||t*4|L", 2, "an empty chunk"),
        (f"{PP} 2 {LAYOUT} Et*4|t*4mL", 2, "give E, then"),
        (f"{PP} 2 {LAYOUT} Et*99999999999L", 2, "the most repeats"),
        (f"{PP} 2 {CHUNK} 2 --global-batch-size 6", 2, "interleaved"),
        (f"{CHUNK} 2", 1, f"needs {PP} above 1"),
        ("--global-batch-size 6", 2, "not a multiple of --micro-batch-size 2 × 2 data-parallel ranks"),
        ("--overlap-param-gather", 2, "needs --use-distributed-optimizer"),
        ("--num-attention-heads 5", 1, "--hidden-size 64 is not a multiple"),
        ("--group-query-attention --num-query-groups 3", 1, "not a multiple of --num-query-groups 3"),
        ("--max-position-embeddings 16", 1, "--seq-length 32 is above"),
        ("--position-embedding-type rope --rotary-percent 0.2", 1, "pairs of channels"),
        ("--recompute-granularity full --recompute-num-layers 3", 1, "divide a stage's 8 layers"),
        ("--checkpoint-activations --recompute-method block --recompute-num-layers 9", 1, "at most a stage's 8"),
        ("--recompute-granularity selective --recompute-method block", 1, "needs --recompute-granularity full"),
    ],
)
def test_what_does_not_divide_is_refused(flags, world_size, expected):
    assert expected in refusal(flags, world_size)
