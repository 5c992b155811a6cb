"""What is particular to a mixture's plan. `test_planner` compares whole ones with traces."""

import pytest

from megatron.fp8lm.planning.cluster import Assumptions, Cluster
from megatron.fp8lm.planning.cost import Launch, Prices, Tally, Wait
from megatron.fp8lm.planning.job import Job
from tests.fp8lm.planning.jobs import SMALL, planned, planner_on

MIXTURE = "--num-layers 2 --swiglu --disable-bias-linear --moe-ffn-hidden-size 128 --opt-level O4 --num-experts"
EP2, GROUPED = "--expert-model-parallel-size 2", "--fp8-recipe guarded"


def counts(plan):
    demands = plan.work[0].each.demands
    return demands.count(Launch), demands.count(Wait)


def test_only_a_loop_grows_with_the_experts_and_only_a_loop_or_a_link_makes_the_host_wait():
    few, many = (planned(f"{MIXTURE} {count} {GROUPED}", 1) for count in (4, 16))
    assert counts(few) == counts(many) == (counts(few)[0], 0) and "loop" not in str(few.notices)
    assert few.micro_batch.gpu["gemm_grouped_fp8"] > 0 and "idle" not in few.micro_batch.gpu
    grouped = Launch("_scaled_grouped_mm", memory=0, unit="grouped_fp8", arithmetic=1)
    assert Prices(Assumptions(fp8=0.5, grouped=0.5), attention=1).launch(grouped) == 4
    assert counts(planned(f"{MIXTURE} 4 {GROUPED} {EP2}", 2))[1] == 2
    few, many = (planned(f"{MIXTURE} {count}", 1) for count in (4, 8))
    assert counts(many)[0] > counts(few)[0] and counts(many)[1] == 2 and "run in a loop" in many.notices[-1]


def test_a_wait_stops_the_host_from_running_ahead():
    prices = Prices(Assumptions(launch_us=1e6, memory=1), attention=1)
    short, long = Launch("short", 0.5), Launch("long", 10)
    queued = short, short, long  # the GPU waits for each launch, and the host then for the last kernel
    assert prices.idle(Wait(queued)) == pytest.approx((2, 10))
    after = (short,) * 20
    assert prices.host(Tally.of([*queued, *after])) == 23 and prices.gpu(Tally.of([*queued, *after])) == 21
    assert prices.host(Tally.of([*queued, Wait(queued), *after])) == 33


def test_a_busier_rank_needs_more_up_to_all_tokens():
    plans = [planned(f"{MIXTURE} 8 {EP2}", 2, Cluster(assumptions=Assumptions(imbalance=x))) for x in (1, 2, 50)]
    even, twice, most = (plan.memory.activations for plan in plans)
    assert even < twice == most and plans[0].memory.state == plans[1].memory.state


def test_the_search_deals_out_experts_that_fit_no_other_way():
    from megatron.fp8lm.planning.search import best_layouts

    fixed = "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --recompute-granularity selective"
    job = Job.of(f"{SMALL} {MIXTURE} 32 {GROUPED} {fixed}".split(), 2)
    found = best_layouts(job, planner_on(Cluster()))
    assert sorted(each.plan.config.parallel.expert_model_parallel_size for each in found) == [1, 2]
    room = sum(each.plan.memory.peak for each in found) / 2 / Cluster().gpu.memory_bytes
    tight = best_layouts(job, planner_on(Cluster(assumptions=Assumptions(usable=room))))
    assert [each.flags for each in tight] == [f"{EP2} --expert-tensor-parallel-size 1"]
