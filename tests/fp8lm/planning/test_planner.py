import pytest

from fp8 import gpus
from megatron.fp8lm.planning.cluster import Assumptions, Cluster
from megatron.fp8lm.planning.cost import Launch
from megatron.fp8lm.planning.job import Job
from megatron.fp8lm.planning.recorder import Outcomes, Recorder
from tests import workers
from tests.fp8lm.planning.jobs import planned, planner_on
from tests.training_runs import INTERLEAVED, LLAMA, PP, SP, TINY, ZERO, batches_for, trainer_for

RECOMPUTED = "--recompute-granularity full --recompute-num-layers 2"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
FOUR_PARTS = "--context-parallel-size 4 --seq-length 512"
GATHERED = "--context-parallel-size 2 --cp-comm-type all_gather"
UNEVEN = "--pipeline-model-parallel-size 3 --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers"
ACCOUNTED = (
    "--pipeline-model-parallel-size 3 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
)
CHUNKS = "--num-virtual-stages-per-pipeline-rank 2 --num-layers 8"
EXPERTS = "--num-experts 8 --moe-ffn-hidden-size 256 --moe-aux-loss-coeff 0.01 --expert-model-parallel-size"
EXTENDED = {  # GPUs, stage, flags
    "deep pipeline": (4, 0, "--opt-level O4 --pipeline-model-parallel-size 4 --num-layers 12 --global-batch-size 10"),
    "interleaved": (4, 0, f"--opt-level O4 {SP} {INTERLEAVED} --global-batch-size 8"),
    "many replicas": (12, 0, f"--opt-level O2 --fp8-recipe delayed {SHARDED} --num-layers 3 --global-batch-size 48"),
    "even runs": (40, 0, f"--opt-level O4 {SHARDED} --num-layers 8 --global-batch-size 80"),
    "the embedding alone": (3, 0, f"--opt-level O4 {ACCOUNTED} --num-layers 1 --global-batch-size 8"),
    "uneven chunks, BF16 dW": (3, 2, f"--opt-level O3 --no-fp8-wgrad {UNEVEN} 3 {CHUNKS} --global-batch-size 12"),
    "context": (12, 0, f"--opt-level O4 {SHARDED} {FOUR_PARTS} --num-layers 3 --global-batch-size 24"),
    "gathered context": (2, 0, f"--opt-level O3 {GATHERED} --reset-attention-mask --global-batch-size 8"),
    "experts": (40, 0, f"--opt-level O4 {SHARDED} {EXPERTS} 4 --num-layers 3 --global-batch-size 160"),
    "grouped experts among dense layers": (
        8,
        1,
        f"--opt-level O3 --fp8-recipe guarded {SP} {PP} {EXPERTS} 2 --moe-layer-freq 2 --moe-layer-recompute "
        "--disable-bias-linear --num-layers 8 --global-batch-size 16",
    ),
    "layers of three kinds": (
        3,
        2,
        f"--opt-level O4 {UNEVEN} 4 --first-last-layers-bf16 {RECOMPUTED} --recompute-method block",
    ),
}


@pytest.mark.parametrize("name", EXTENDED)
def test_a_plan_from_miniatures_equals_a_trace_of_the_whole_job(name):
    ranks, index, flags = EXTENDED[name]
    plan = planned(flags, ranks)
    from megatron.fp8lm.planning.miniature import micro_batches
    from megatron.fp8lm.planning.trace import watched_trainer
    from megatron.fp8lm.training.dry_run import trace_step

    with watched_trainer(plan.config, 1000, index, Outcomes(plan.cluster), 1e9) as (trainer, recorder):
        building = recorder.launches
        trace_step(trainer, micro_batches(plan.config))
        sent = {link: meter.sent for link, meter in trainer.topology.meters().items()}
    stage, work = plan.stages[index], plan.work[index]
    launches = (work.each.demands * micro_batches(plan.config) + work.once.demands + work.once.ends).count(Launch)
    assert launches == pytest.approx(work.each.launches * micro_batches(plan.config) + work.once.launches)
    assert launches == pytest.approx(recorder.launches - building, rel=0.05)
    assert stage.sent == pytest.approx(sent, rel=0.01)
    assert stage.memory.peak == pytest.approx(recorder.peak, rel=0.03)
    least = stage.memory.state - (stage.memory.peak - stage.least_peak)
    assert least <= sum(trainer.optimizer.memory().values()) <= stage.memory.state


def _real_step(flags):
    with Recorder() as recorder, trainer_for(flags) as trainer:
        recorder.peak = recorder.live
        trainer.train_step(batches_for(trainer))
        trainer.optimizer.finish_weights()
        sent = {link: meter.sent for link, meter in trainer.topology.meters().items()}
        return recorder.peak, sum(trainer.optimizer.memory().values()), sent


def test_a_plan_for_cpus_matches_real_ranks():
    flags = f"--bf16 --opt-level O4 --seq-length 128 --num-layers 6 {LLAMA} {PP} {ZERO} --global-batch-size 16"
    peaks, states, sent = zip(*workers.run(4, _real_step, flags), strict=True)
    plan = planned(flags, 4, cluster=None, base=TINY)
    assert plan.time is None
    assert plan.memory.peak == pytest.approx(max(peaks), rel=0.05)
    assert [stage.memory.state for stage in plan.stages] == [max(states[:2]), max(states[2:])]
    total = {link: sum(each[link] for each in sent) for link in sent[0]}
    assert plan.wire_bytes_by_link == pytest.approx(total, rel=0.01)


def test_context_parallelism_divides_attention_and_prices_its_link():
    flags = "--opt-level O4 --num-layers 2 --kv-channels 128 --seq-length 8192 --attention-backend flash"
    whole = planned(flags, 1).micro_batch.gpu
    assert "context_link" not in whole
    for method in "--context-parallel-size 2", GATHERED:
        plan = planned(f"{flags} {method}", 2)
        assert plan.micro_batch.gpu["attention"] == pytest.approx(whole["attention"] / 2, rel=0.01)
        assert plan.micro_batch.gpu["context_link"] > 0 and plan.to_json()["wire_bytes_by_link"]["context"] > 0


def test_of_uneven_stages_the_heaviest_is_reported():
    plan = planned(f"--opt-level O4 {UNEVEN} 1 --global-batch-size 8", 3)
    values = plan.to_json()
    assert [stage["layers"] for stage in values["stages"]] == [1, 4, 1]
    first, middle, last = (stage["peak_memory_bytes"] for stage in values["stages"])
    assert values["heaviest_stage"] == 1
    assert values["peak_memory_bytes"] == middle == sum(values["memory_bytes"].values()) > max(first, last)


@pytest.mark.parametrize(("size", "ranks"), [("7b", 32), ("13b", 32), ("175b", 128)])
def test_o4_takes_at_most_half_of_bf16s_memory(size, ranks):
    wide, narrow = (planned(f"--preset gpt-{size} --opt-level {level}", ranks, base="") for level in ("O0", "O4"))
    from megatron.fp8lm.training.summary import count_parameters

    assert narrow.memory.peak <= wide.memory.peak / 2
    assert wide.parameters == narrow.parameters == count_parameters(wide.config.model, 50257)
    assert wide.checkpoint_bytes == 12 * wide.parameters  # FP32 masters and moments


def test_a_bf16_steps_arithmetic_is_what_the_trainer_counts():
    instant = {"launch_us": 0, "collective_host_us": 0, "kernel_us": 0, "memory": 1e9, "issue": 1e9}
    free = Assumptions(bf16=1, attention=1, attention_tokens=0, **instant)
    plan = planned("--hidden-size 1024 --vocab-size 1024 --global-batch-size 8", 1, Cluster(assumptions=free))
    assert plan.tflops_per_gpu == pytest.approx(989, rel=0.005)  # attention's backward pass repeats one product


def test_slower_links_and_deeper_pipelines_cost_time():
    flags, slow = "--preset gpt-7b --opt-level O0", Cluster(network_gbit_per_s=1)
    fast, starved = (planned(flags, 32, cluster, base="") for cluster in (Cluster(), slow))
    crossing = sum(fast.stages[0].sent.values()) * 3 / 31  # to the three other nodes, after the sum within this one
    assert starved.time.exchange == pytest.approx(crossing / (1e9 / 8 * slow.assumptions.links), rel=0.03)
    assert starved.time.micro_batches == fast.time.micro_batches
    deep = planned("--preset gpt-175b --opt-level O0", 128, base="").time
    assert deep.bubble / deep.micro_batches == pytest.approx(3 / 128, rel=0.05)


def _timed(plan, **constants):
    """The same traces under other assumptions."""
    from megatron.fp8lm.planning.timing import step_time

    return step_time(plan.work, plan.config, Cluster(assumptions=Assumptions(**constants)))


@pytest.fixture(scope="module")
def large():
    return planned("--preset gpt-175b --opt-level O4", 128, base="")


def test_the_range_is_the_plan_at_each_end_of_its_constants(large):
    low, high = large.tokens_per_s_range
    assert low < large.tokens_per_s < high
    slowest = planned("--opt-level O4", 1, Cluster().at_end("slow"))
    assert slowest.tokens_per_s_range[0] == pytest.approx(slowest.tokens_per_s)
    assert slowest.tokens_per_s == pytest.approx(planned("--opt-level O4", 1).tokens_per_s_range[0])


@pytest.mark.parametrize(
    "name", sorted(set(Assumptions().ranges()) - {"flash", "grouped", "mxfp8", "repairs", "tiles_by_tiles"})
)
def test_each_constants_slow_end_is_slower_than_its_fast_end(large, name):
    ends = Assumptions().ranges()[name]
    on_host = name in ("launch_us", "collective_host_us")
    limit = {"launch_us": 200} if on_host else {"launch_us": 0, "collective_host_us": 0}
    slow, fast = (_timed(large, **limit | {name: ends[end]}).total for end in ("slow", "fast"))
    assert slow > fast


def test_every_tensor_parallel_message_is_waited_for_in_full(large):
    instant = {"launch_us": 0, "collective_host_us": 0, "collective_us": 0, "hop_us": 0, "network_hop_us": 0}
    half, whole = (_timed(large, links=share, **instant).micro_batches for share in (0.5, 1))
    sent = large.stages[-1].sent
    assert half - whole == pytest.approx(sent["tensor"] / 450e9 + sent["pipeline"] / 50e9, rel=0.01)


def test_what_only_the_last_micro_batch_does_is_charged_once():
    early, late = (planned(f"--global-batch-size 16 {flag}", 2).work[0] for flag in ("--overlap-grad-reduce", ""))
    assert early.each.demands == late.each.demands
    assert early.once.ends.count(Launch) > late.once.ends.count(Launch)


def test_a_small_model_waits_for_the_host():
    plan = planned("--opt-level O4 --global-batch-size 8", 1)
    assert plan.micro_batch.total == pytest.approx(plan.work[0].each.launches * Assumptions().launch_us / 1e6)
    assert plan.time.micro_batches == pytest.approx(4 * plan.micro_batch.total, rel=0.1)


def test_attention_is_priced_by_the_backend_that_the_gpu_would_use():
    from megatron.fp8lm.planning.cost import attention_share

    def share(flags, gpu="h100"):
        return attention_share(Job.of(f"--preset gpt-7b {flags}".split(), 1).config(), Cluster(gpus.named(gpu)))

    cudnn, flash = Assumptions().attention, Assumptions().attention * Assumptions().flash
    assert share("") == share("--attention-backend fused") == share("--attention-backend flash", "a100") == cudnn
    assert share("--attention-backend flash") == share("--deterministic-mode") == flash
    assert share("--seq-length 512") < cudnn < share("--seq-length 8192")


def test_memory_is_reserved_by_layout(large):
    alone, wide = planned("--opt-level O4", 1), planned("--preset gpt-175b --opt-level O0", 128, base="")
    assert (alone.reserve.nccl, alone.reserve.stream_pools) == (0, 0)
    assert large.reserve.nccl - wide.reserve.nccl == 7 * 450 << 20  # one-byte sums over the tensor link are all-to-alls
    assert wide.reserve.stream_pools > large.reserve.stream_pools > 0
    assert large.usable_bytes == Cluster().gpu.memory_bytes - large.reserve.total < alone.usable_bytes
    flat = planned("--opt-level O4", 1, Cluster(assumptions=Assumptions(usable=0.5)))
    assert flat.usable_bytes == Cluster().gpu.memory_bytes // 2


def test_each_gpu_gets_the_recipe_that_training_would_choose():
    plan = planned("--opt-level O4", 1, Cluster(gpus.named("a100")))
    assert plan.config.precision.recipe.product == "native"
    assert "no FP8 tensor cores" in plan.notices[-1]


def test_only_a_small_model_is_warned_about():
    small, large = planned("--opt-level O4", 1), planned("--preset gpt-7b --opt-level O4", 32, base="")
    assert "too small for FP8 to pay" in planner_on(Cluster()).warning(small.config)
    assert planner_on(Cluster(), 50257).warning(large.config) is None
