import functools

import pytest
import torch

from megatron.fp8lm.planning.recorder import Recorder
from megatron.fp8lm.training.inputs import prepare
from tests import workers
from tests.document_runs import EOD, MASKS, batches_for, gradient_error, train
from tests.fp8lm.checkpoint.launches import assert_same_values, launch
from tests.fp8lm.command_lines import refusal, resolved
from tests.training_runs import INTERLEAVED, LLAMA, PP, SP, TP, ZERO, trainer_for

CP2, CP4, GATHER = "--context-parallel-size 2", "--context-parallel-size 4", "--cp-comm-type all_gather"
DEEP, PER_TOKEN = "--num-layers 4", "--calculate-per-token-loss"
WINDOWS = f"{LLAMA} --window-size 5,0 --window-attn-skip-freq 2 --window-rotary-base 100 --qk-layernorm"
OLMO = f"{LLAMA} --qk-layernorm --qk-layernorm-across-heads --z-loss-coeff 0.01"
# By the number of ranks: the model, and its layout. LLAMA has two key-value heads, so four ranks gather them.
LAYOUTS = {
    2: [
        ("", CP2),
        ("", f"{CP2} {GATHER} {ZERO}"),
        (LLAMA, f"{CP2} {ZERO}"),
        (MASKS, CP2),
        (MASKS, f"{CP2} {GATHER}"),
        ("--reset-position-ids", f"{CP2} {GATHER}"),
        (LLAMA, f"{CP2} {GATHER} --no-layer-fusion"),
        (WINDOWS, CP2),
        (f"{WINDOWS} {MASKS}", f"{CP2} {GATHER}"),
    ],
    4: [
        ("", CP4),
        (WINDOWS, CP4),
        (OLMO, f"{CP2} {SP}"),
        (f"{LLAMA} {MASKS}", f"{CP4} {ZERO}"),
        (f"{LLAMA} {MASKS}", f"{CP2} {TP}"),
        (MASKS, f"{CP2} {SP}"),
        ("", f"{CP2} {GATHER} {SP}"),
        (PER_TOKEN, f"{CP2} {ZERO}"),
        ("", f"{CP2} {PP}"),
        (f"{MASKS} {DEEP}", f"{CP2} {GATHER} {INTERLEAVED} {ZERO}"),
    ],
}


@functools.cache
def alone():
    models = list(dict.fromkeys(model for layouts in LAYOUTS.values() for model, _ in layouts))
    return dict(zip(models, train(1, *models), strict=True))


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_fp32_matches_one_process(ranks):
    runs = train(ranks, *(" ".join(case) for case in LAYOUTS[ranks]))
    for run, case in zip(runs, LAYOUTS[ranks], strict=True):
        assert run.figures == pytest.approx(alone()[case[0]].figures, rel=1e-4), case
        assert gradient_error(run.gradient, alone()[case[0]].gradient) < 1e-4, case


def test_one_byte_on_the_link_is_close_and_shows_in_health():
    flags = f"{CP2} {LLAMA} --health-interval 2 --cp-link-format"
    runs = train(2, *(f"{flags} {fmt} {method}" for method in ("", GATHER) for fmt in ("int8", "e4m3")))
    for run, (error, least_db, most_db) in zip(runs, [(0.03, 38, 50), (0.12, 28, 35)] * 2, strict=True):
        assert 1e-4 < gradient_error(run.gradient, alone()[LLAMA].gradient) < error
        assert least_db < run.health.links["context"].snr_db < most_db


@pytest.mark.parametrize("method", ["", f"{GATHER} {MASKS}"], ids=["a2a", "all_gather"])
def test_recomputation_and_health_change_no_bit(method):
    flags = f"{CP2} {method} --bf16 --opt-level O4 --hidden-dropout 0.1 --attention-dropout 0.1"
    others = "--recompute-granularity selective", "--recompute-granularity full --health-interval 1"
    plain, *runs = train(2, flags, *(f"{flags} {other}" for other in others))
    for run in runs:
        assert run.figures == plain.figures and gradient_error(run.gradient, plain.gradient) == 0


def test_a_run_resumes_exactly_and_under_another_size(tmp_path):
    flags = f"--num-layers 1 --global-batch-size 4 {LLAMA}"
    dropout = f"{flags} {CP2} {ZERO} --hidden-dropout 0.1 --attention-dropout 0.1"
    straight = launch(f"{dropout} --save {tmp_path}", 3, 2, save_at=[2])
    resumed = launch(f"{dropout} --load {tmp_path}", 1, 2)
    assert resumed.losses == straight.losses[2:] and resumed.final.stored == straight.final.stored
    one, four = launch(f"{flags} --load {tmp_path}", 1), launch(f"{flags} {CP4} {ZERO} --load {tmp_path}", 1, 4)
    for other in one, four:
        assert_same_values(other.loaded, resumed.loaded)
    assert four.losses == pytest.approx(one.losses, rel=1e-4)


def _saved_and_sent(variants):
    """For one micro-batch: the bytes that its forward pass leaves, and what both passes send on the context link."""
    found = []
    for flags in variants:
        with trainer_for(flags) as trainer:
            shard, batch = trainer.model.context.context_parallel, next(batches_for(trainer))
            inputs = prepare(batch, trainer.config, EOD, trainer.topology.device, shard)
            trainer.model.chunks[0](*inputs[:4]).backward()  # fills the caches of weights
            with Recorder() as recorder:
                hidden = trainer.model.chunks[0](inputs.tokens, packing=inputs.packing)
                saved = recorder.live
                hidden.backward(torch.ones_like(hidden))
                assert recorder.live <= hidden.nbytes + 0.02 * saved, "the backward pass leaves a message behind"
            found.append((saved, shard and shard.link.meter.sent))
    return found


def test_one_byte_halves_the_traffic_and_saved_activations_fall_with_the_ranks():
    flags = f"{LLAMA} --bf16 --opt-level O4 --num-layers 2 --hidden-size 256 --kv-channels 128 --seq-length 64"
    methods = ["", GATHER, f"{GATHER} --recompute-granularity selective", f"{GATHER} {MASKS} --micro-batch-size 1"]
    variants = [f"{flags} {CP2} {method}" for method in methods]
    wide = [f"{variant} --cp-link-format native" for variant in variants[:2]]
    found = workers.run(2, _saved_and_sent, variants + wide)[0]
    whole = _saved_and_sent(f"{flags} {method}" for method in methods)
    for (saved, _), (alone_saved, _) in zip(found, whole, strict=False):
        assert 0.35 < saved / alone_saved < 0.52
    for (_, narrow_sent), (_, wide_sent) in zip(found, found[-2:], strict=False):
        assert 0.5 < narrow_sent / wide_sent < 0.53


def test_the_method_is_chosen_by_the_heads_and_announced():
    def chosen(flags, ranks=4):
        config = resolved(f"{LLAMA} {flags}", ranks)
        return config.parallel.cp_comm_type, config.parallel.data_parallel_size, " ".join(config.notices)

    assert chosen(CP2) == (
        "a2a",
        2,
        f"Context parallelism uses --cp-comm-type a2a: {CP2} divides the 2 key-value heads.",
    )
    assert chosen(f"{CP2} {TP}")[:2] == chosen(CP4)[:2] == ("all_gather", 1)
    assert "does not divide the 1 key-value head of a tensor-parallel rank" in chosen(f"{CP2} {TP}")[2]
    assert "a2a in place of p2p" in chosen(f"{CP2} --cp-comm-type p2p")[2]
    assert chosen(f"{CP2} --cp-comm-type allgather all_gather") == ("all_gather", 2, "")
    assert chosen(f"{CP4} {PP} --dry-run", 1)[:2] == ("all_gather", 1)
    unused = "--cp-comm-type a2a (one context-parallel rank), --cp-link-format int8 (no such link)"
    assert unused in chosen("--cp-comm-type a2a --cp-link-format int8")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LLAMA} {CP4} --cp-comm-type a2a", "does not divide the 2 key-value heads: use all_gather"),
        (f"{CP2} --cp-comm-type a2a all_gather", "give one type"),
        (f"{CP2} --cp-comm-type ring", "choose from a2a, all_gather"),
        (f"{CP4} {GATHER} --seq-length 36", f"--seq-length 36 is not a multiple of twice {CP4}"),
        (f"{CP2} {SP} --seq-length 30", f"--seq-length 30 is not a multiple of {CP2} × 2 sequence-parallel ranks"),
        (f"{CP4} {PP}", f"× {CP4} needs a multiple of 8 ranks, and this run has 4"),
        (f"{CP2} {GATHER} --attention-backend fused", "cannot take gathered keys"),
        ("--context-parallel-size 0", "the least is 1"),
    ],
)
def test_mistakes_are_named(flags, message):
    assert message in refusal(flags, 4)
