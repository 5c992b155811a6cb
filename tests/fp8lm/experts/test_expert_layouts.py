import functools

import pytest
import torch

from tests import workers
from tests.document_runs import batches_for, gradient_error, train
from tests.fp8lm.checkpoint.launches import assert_same_values, launch, own_state
from tests.fp8lm.experts.runs import DEEPSEEK, EP2, EP4, ETP1, MIXTRAL, O4, SWITCH
from tests.training_runs import INTERLEAVED, PP, SP, TP, ZERO, trainer_for

CP = "--context-parallel-size 2"
DEEP = "--num-layers 4 --moe-layer-freq [0,1]*2"  # with interleaving, the first stage has no experts
LAYOUTS = {
    2: [(SWITCH, EP2), (MIXTRAL, SP), (f"{MIXTRAL} --calculate-per-token-loss", ZERO), (SWITCH, f"{TP} {ETP1}")],
    4: [
        (f"{DEEPSEEK} --micro-batch-size 1", f"{EP2} {ZERO}"),
        (DEEPSEEK, f"{EP2} {SP}"),
        (MIXTRAL, f"{EP2} {TP}"),
        (MIXTRAL, f"{EP4} {ETP1} {SP} {CP} {ZERO}"),
        (f"{DEEPSEEK} {DEEP} --micro-batch-size 1", f"{EP2} {INTERLEAVED} {ZERO}"),
        (MIXTRAL, f"{EP2} {PP} --expert-tensor-parallel-size 1 --overlap-grad-reduce"),
    ],
}


@functools.cache
def alone():
    models = list(dict.fromkeys(model for layouts in LAYOUTS.values() for model, _ in layouts))
    return dict(zip(models, train(1, *models), strict=True))


def trained(gradient):
    return {name: values for name, values in gradient.items() if not name.endswith("expert_bias")}


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_fp32_matches_one_process(ranks):
    runs = train(ranks, *(" ".join(case) for case in LAYOUTS[ranks]))
    for run, case in zip(runs, LAYOUTS[ranks], strict=True):
        assert run.figures == pytest.approx(alone()[case[0]].figures, rel=1e-4), case
        assert gradient_error(trained(run.gradient), trained(alone()[case[0]].gradient)) < 1e-4, case


def test_each_transfer_is_rounded_alone_and_shows_in_health():
    transfers = "dispatch-fwd", "combine-fwd", "combine-bwd", "dispatch-bwd"
    flags = [f"{MIXTRAL} {EP2} --health-interval 2 --moe-{transfer}-dtype e4m3" for transfer in transfers]
    exact, *runs = train(2, f"{MIXTRAL} {EP2}", *flags)
    for transfer, run in zip(transfers, runs, strict=True):
        assert (run.figures[0] == exact.figures[0]) == transfer.endswith("bwd")
        assert 1e-4 < gradient_error(run.gradient, exact.gradient) < 0.3
        assert 28 < run.health.links["experts"].snr_db < 35


def test_recomputation_overlap_and_health_change_no_bit():
    flags = f"{DEEPSEEK} {EP2} {O4} --hidden-dropout 0.1 --moe-input-jitter-eps 0.01"
    flags += " --moe-router-load-balancing-type global_aux_loss"
    others = "--moe-layer-recompute --overlap-grad-reduce", "--recompute-granularity full --health-interval 1"
    plain, *runs = train(2, flags, *(f"{flags} {other}" for other in others))
    for run in runs:
        assert run.figures == plain.figures and gradient_error(trained(run.gradient), trained(plain.gradient)) == 0
    assert "decoder.layers.1.mlp.experts.linear_fc2" in runs[1].health.layers


def _lopsided(variants):
    """All tokens choose expert 0, so one rank's experts get none. Then that expert alone goes wrong."""
    found = []
    for flags in variants:
        with trainer_for(flags) as trainer:
            layers = [layer.mlp for layer in trainer.model.chunks[0].decoder.layers]
            for mlp in layers:
                mlp.router.expert_bias[0] = 5
            batches = batches_for(trainer)
            first, load = trainer.train_step(batches), trainer.experts.balance.load.tolist()
            moved = layers[0].router.expert_bias.tolist()
            trainer.optimizer.finish_weights()
            if 0 in layers[0].experts.held:
                slot = layers[0].experts.linear_fc2.weight.fp8_slot
                slot.assign(torch.full((slot.rows, slot.columns), torch.inf))
            before, second = own_state(trainer).stored, trainer.train_step(batches)
            found.append((first, load, moved, second, own_state(trainer).stored == before))
    return found


def test_all_tokens_on_one_expert_and_a_skipped_step():
    flags = f"{SWITCH} --moe-router-score-function sigmoid --moe-router-enable-expert-bias --num-layers 2 {EP2} {ZERO}"
    for found in workers.run(4, _lopsided, [f"{flags} {O4} --health-interval 1", f"{flags} {TP} {ETP1}"]):
        for first, load, moved, second, unchanged in found:
            assert not first.skipped and load == [[8 * 16, 0, 0, 0]] * 2
            assert moved == pytest.approx([4.999, 0.001, 0.001, 0.001])
            assert second.skipped and unchanged
            assert second.origin.tensor == "the parameter decoder.layers.0.mlp.experts.linear_fc2.weight"


def test_a_run_resumes_exactly_and_under_other_layouts(tmp_path):
    flags = f"{DEEPSEEK} {O4} --num-layers 1 --hidden-size 160 --moe-ffn-hidden-size 80 --hidden-dropout 0.1"
    straight = launch(f"{flags} {EP4} {ZERO} --save {tmp_path}", 3, 4, save_at=[2])
    resumed = launch(f"{flags} {EP4} {ZERO} --load {tmp_path}", 1, 4)
    assert resumed.losses == straight.losses[2:] and resumed.final.stored == straight.final.stored
    assert resumed.loaded.values["decoder.layers.0.mlp.router.expert_bias", "master"].any()
    for layout, ranks in (f"{EP2} {ZERO}", 4), ("", 1):
        other = launch(f"{flags} {layout} --load {tmp_path}", 1, ranks)
        assert_same_values(other.loaded, resumed.loaded)
        assert "converted" not in other.said and other.losses == pytest.approx(resumed.losses, rel=0.02)
    # Shards of experts have other blocks, so they are loaded where nothing is rounded, and saved again.
    wide = f"{flags} --no-bf16 --opt-level O0"
    shards = launch(f"{wide} {SP} --load {tmp_path} --save {tmp_path}/shards", 0, 2)
    assert_same_values(shards.loaded, resumed.loaded)
    assert_same_values(launch(f"{wide} --load {tmp_path}/shards").loaded, resumed.loaded)
