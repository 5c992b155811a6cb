import pytest

from megatron.fp8lm.planning.cluster import Assumptions, Cluster
from megatron.fp8lm.planning.job import Job
from tests.fp8lm.planning.jobs import planner_on

MODEL = """--num-layers 4 --hidden-size 256 --num-attention-heads 2 --seq-length 256 --vocab-size 1000 --bf16
    --global-batch-size 4 --hidden-dropout 0 --attention-dropout 0"""
TIGHT = Cluster(assumptions=Assumptions(usable=55e6 / Cluster().gpu.memory_bytes))


@pytest.fixture(scope="module")
def planner():
    return planner_on(TIGHT)


def test_the_search_finds_the_fastest_of_all_that_fit(planner):
    from megatron.fp8lm.planning.search import best_layouts

    job = Job.of(f"{MODEL} --tensor-model-parallel-size 1 --recompute-granularity selective".split(), 2)
    layouts = [
        f"--pipeline-model-parallel-size {stages} {chunks}--micro-batch-size {size}"
        for stages in (1, 2)
        for chunks in ("", "--num-virtual-stages-per-pipeline-rank 2 ")
        for size in (1, 2, 4)
    ]
    plans = {flags: planner.plan(config) for flags in layouts if (config := job.with_flags(flags).config_if_valid())}
    fitting = sorted((flags for flags in plans if plans[flags].fits), key=lambda flags: -plans[flags].tokens_per_s)
    assert len(fitting) > 2
    assert max(plans, key=lambda flags: plans[flags].tokens_per_s) not in fitting
    assert [found.flags for found in best_layouts(job, planner, count=2)] == fitting[:2]


def test_the_search_divides_a_sequence_that_fits_no_other_way(planner):
    from megatron.fp8lm.planning.search import best_layouts

    fixed = "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --micro-batch-size 1"
    job = Job.of(f"{MODEL} {fixed} --seq-length 8192 --recompute-granularity selective".split(), 2)
    needed = planner.plan(job.config()).memory.peak
    cluster = Cluster(assumptions=Assumptions(usable=0.8 * needed / Cluster().gpu.memory_bytes))
    assert [found.flags for found in best_layouts(job, planner_on(cluster))] == ["--context-parallel-size 2"]


def test_the_largest_model_fits_and_no_deeper_or_wider_one_does(planner):
    from megatron.fp8lm.planning.search import largest_model

    job = Job.of(f"{MODEL} --tensor-model-parallel-size 1".split(), 1)
    found = largest_model(job, planner)
    job, model = job.with_flags(found.flags), found.plan.config.model
    assert planner.plan(job.config()).fits
    assert model.kv_channels == 128
    heads = model.num_attention_heads + 1
    wider = f"--num-attention-heads {heads} --hidden-size {128 * heads} --ffn-hidden-size {512 * heads}"
    for larger in (f"--num-layers {model.num_layers + 1}", f"{wider} --num-layers {2 * heads}"):
        assert not planner.plan(job.with_flags(larger).config()).fits
