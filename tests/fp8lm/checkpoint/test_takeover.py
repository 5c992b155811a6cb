"""Resuming from checkpoints that the installed megatron-core wrote with its own optimizers, in each of its layouts."""

import functools
import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.megatron_lm import core_checkpoints, without_cuda
from benchmarks.megatron_lm.core_checkpoints import ADAM_STEPS, ITERATION, LOSS_SCALE, VALIDATED, state_of
from megatron.fp8lm.checkpoint import Checkpoint
from megatron.fp8lm.checkpoint.directory import TAKEOVER_DIRECTORY, TRACKER
from megatron.fp8lm.checkpoint.megatron_format import buckets
from megatron.fp8lm.checkpoint.takeover import MegatronCheckpoint
from megatron.fp8lm.config import parse
from megatron.fp8lm.errors import UserError
from tests import workers
from tests.fp8lm.checkpoint.commands import RUN, fp8lm, kept
from tests.fp8lm.checkpoint.launches import contents, launch
from tests.fp8lm.experts.runs import DEEPSEEK, EP2, ETP1, MIXTRAL, SWITCH
from tests.training_runs import INTERLEAVED, LLAMA, PP, TINY, TP

GPT = f"{TINY} --hidden-size 48 --bf16"  # vectors of 48 leave padding between the parameters
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 15000"
COMMAND = f"{RUN} --global-batch-size 8 --bf16"
# The order in which Transformer Engine's layer registers them: each norm belongs to the linear layer after it.
ENGINE_ORDER = "linear_proj input_layernorm linear_qkv q_layernorm k_layernorm pre_mlp_layernorm linear_fc1 linear_fc2"


def in_transformer_engines_order(chunk):
    named = list(chunk.named_parameters())
    places = [i for i, (name, _) in enumerate(named) if ".layers." in name]
    key = lambda item: (int(item[0].split(".")[2]), ENGINE_ORDER.split().index(item[0].split(".")[-2]))  # noqa: E731
    for place, item in zip(places, sorted((named[i] for i in places), key=key), strict=True):
        named[place] = item
    chunk.named_parameters = lambda *args, **kwargs: iter(named)


def with_fp8_buffers(chunk):
    """--fp8-param-gather gives the layers' matrices buffers of their own. Without a GPU, another dtype does that."""
    in_transformer_engines_order(chunk)
    for parameter in chunk.decoder.layers.parameters():
        parameter.data = parameter.data.half() if parameter.dim() == 2 else parameter.data


def with_grouped_experts(chunk):
    """Transformer Engine's grouped linear layers each register all experts' weights, and then their biases."""
    named = list(chunk.named_parameters())
    places = [i for i, (name, _) in enumerate(named) if ".experts." in name]
    key = lambda item: (int((words := item[0].split("."))[2]), words[-2], words[-1] == "bias")  # noqa: E731
    for place, item in zip(places, sorted((named[i] for i in places), key=key), strict=True):
        named[place] = item
    chunk.named_parameters = lambda *args, **kwargs: iter(named)


def with_remainders(original, optimizer, parameter):
    """The precision-aware optimizer keeps only the low 16 bits of each master."""
    tensors = original(optimizer, parameter)
    return tensors | {"param": tensors["param"].detach().view(torch.int16)[::2].clone()}


LAYOUTS = {
    "plain": (f"{GPT} {TP} {PP}", None, {}),
    "plain_fp32": (f"{TINY} {LLAMA} {TP}", None, {}),
    "buckets": (f"{GPT} {BUCKETS}", "dp_reshardable", {}),
    "buckets_fp16": (f"{TINY} {LLAMA} {TP} --fp16", "dp_reshardable", {}),
    "buckets_uneven": (f"{GPT} {PP} --decoder-first-pipeline-num-layers 1 {BUCKETS}", "dp_reshardable", {}),
    "buckets_interleaved": (f"{GPT} {TP} {INTERLEAVED}", "dp_reshardable", {}),
    "buckets_chained": (
        f"{GPT} {LLAMA} {INTERLEAVED}",
        "dp_reshardable",
        {"optimizer": {"overlap_param_gather": True, "overlap_param_gather_with_optimizer_step": True}},
    ),
    "transformer_engine": (
        f"{GPT} {LLAMA} --add-qkv-bias {TP} {BUCKETS}",
        "dp_reshardable",
        {"adapt": in_transformer_engines_order, "core": {"qk_layernorm": True}},
    ),
    "fp8_buffers": (f"{GPT} {INTERLEAVED}", "dp_reshardable", {"adapt": with_fp8_buffers}),
    "remainders": (f"{GPT} {LLAMA} {TP}", "dp_reshardable", {}),
    "fully_reshardable": (f"{GPT} {LLAMA} {TP} {PP}", "fully_reshardable", {}),
    "experts": (f"{GPT} {SWITCH} {EP2} {PP}", "dp_reshardable", {}),
    "experts_divided": (f"{GPT} {DEEPSEEK} --moe-layer-freq [0]+[1]*3 {EP2} {TP} {BUCKETS}", "dp_reshardable", {}),
    "experts_with_the_rest": (f"{GPT} {MIXTRAL} {TP} {PP}", "dp_reshardable", {}),
    "experts_grouped": (
        f"{GPT} {SWITCH} {EP2}",
        "dp_reshardable",
        {"adapt": with_grouped_experts, "recorded": {"moe_grouped_gemm": True}},
    ),
    "experts_fully_reshardable": (f"{GPT} {DEEPSEEK} {EP2} {ETP1} {TP}", "fully_reshardable", {}),
    "experts_plain": (f"{GPT} {MIXTRAL} {EP2} {PP}", None, {}),
    "command": (COMMAND.removeprefix("pretrain"), "dp_reshardable", {}),
}


def _write_all(root):
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    without_cuda.install()
    original = DistributedOptimizer._get_main_param_and_optimizer_states
    for name, (flags, layout, options) in LAYOUTS.items():
        states = functools.partialmethod(lambda *args: with_remainders(original, *args))
        with mock.patch.object(DistributedOptimizer, original.__name__, states if name == "remainders" else original):
            core_checkpoints.write(root / name, parse(flags.split(), dist.get_world_size()), layout, **options)


def rewrite_index(folder, change):
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.state_dict_metadata = {change(key): value for key, value in index.state_dict_metadata.items()}
    for place in index.storage_data:
        object.__setattr__(place, "fqn", change(place.fqn))
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    workers.run(4, _write_all, root)
    rewrite_index(
        folder_of(root, "fp8_buffers"), lambda key: key.replace(".float16", ".uint8").replace(":float16", ":uint8")
    )
    return root


def folder_of(root, name):
    return root / name / f"iter_{ITERATION:07d}"


@pytest.fixture
def live(root, tmp_path):
    """A directory that Megatron saves to, with iterations 10 and 15, and the command that takes it over in place."""
    folder = shutil.copytree(root / "command", tmp_path / "run")
    shutil.copytree(folder / "iter_0000010", folder / "iter_0000015")
    return folder, f"{COMMAND} --load {folder} --save {folder} --save-interval 1"


def expected_state(folder):
    weights = Checkpoint(folder)
    is_fp32 = "fp32" in folder.parent.name  # then the weights are the masters
    states = {name: state_of(weights.values(name) / (1 + 2**-13 * is_fp32)) for name in weights.parameters}
    return {(name, part): values for name, state in states.items() for part, values in state.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_master_and_moment_is_found(root, name):
    checkpoint = MegatronCheckpoint(folder_of(root, name))
    checkpoint.open_optimizer()
    checkpoint.verify(with_optimizer=True)
    expected = expected_state(checkpoint.directory)
    read = lambda name, part: checkpoint.values(name) if part == "master" else checkpoint.moment(name, part)  # noqa: E731
    torch.testing.assert_close({key: read(*key) for key in expected}, expected, rtol=1e-6 * ("fp32" in name), atol=0)
    assert (checkpoint.progress.adam_steps, checkpoint.progress.consumed_valid_samples) == (ADAM_STEPS, VALIDATED)


@pytest.mark.parametrize(
    ("name", "flags", "ranks", "error"),
    [
        ("buckets_interleaved", "--hidden-size 48 --bf16 --use-distributed-optimizer", 2, 0),
        ("buckets_fp16", f"{LLAMA} --fp16 {PP}", 2, 0),
        ("experts", f"--hidden-size 48 --bf16 {SWITCH} {ETP1} {TP}", 2, 0),
        ("buckets", f"--hidden-size 48 --bf16 --opt-level O4 {TP}", 2, 0.1),
    ],
)
def test_a_run_resumes_under_another_layout_and_level(root, name, flags, ranks, error):
    expected = expected_state(folder_of(root, name))
    rows = len(expected["embedding.word_embeddings.weight", "master"])
    run = launch(f"{flags} --padded-vocab-size {rows} --load {root / name}", 1, ranks)
    for key, values in expected.items():
        assert (run.loaded.values[key] - values).norm() <= error * values.norm() / (20 if "master" in key else 1), key
    progress = run.loaded.progress
    assert (progress["iteration"], progress["consumed_samples"], progress["schedule_samples"]) == (10, 80, 72)
    assert (run.loaded.steps, run.loaded.rate) == ({ADAM_STEPS}, pytest.approx(3e-3 * (1 - 72 / 800)))
    assert progress["loss_scale"] == (
        {"value": LOSS_SCALE, "patience": 2, "clean_steps": 0} if "fp16" in name else None
    )


def test_a_wrong_order_of_equal_shapes_is_an_error(root):
    """Each chunk ends where it should, so only the comparison with the weights can tell."""
    norms = {"self_attention.q_layernorm": "self_attention.k_layernorm"}
    norms |= {second: first for first, second in norms.items()}
    orders = {spec: [norms.get(module, module) for module in order] for spec, order in buckets._LAYER_ORDERS.items()}
    checkpoint = MegatronCheckpoint(folder_of(root, "transformer_engine"))
    with mock.patch.object(buckets, "_LAYER_ORDERS", orders):
        checkpoint.open_optimizer()
    with pytest.raises(UserError, match=r"the master of .*_layernorm.weight is not its saved weight"):
        checkpoint.verify(with_optimizer=True)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("linear_proj.bias", "gate.bias", "gate.bias has no known place"),
        ("bucket_idx_1.", "bucket_idx_9.", "does not fit its place"),
        ("bucket_idx_0.exp_avg_sq", "bucket_idx_0.momentum", "buckets do not match its weights"),
        ("exp_avg_sq", "momentum", "no exp_avg_sq for"),
    ],
)
def test_an_unknown_layout_is_refused_with_a_way_out(root, tmp_path, old, new, expected):
    folder = shutil.copytree(folder_of(root, "buckets"), tmp_path / "copy")
    rewrite_index(folder, lambda key: key.replace(old, new))
    with pytest.raises(UserError, match=f"{expected}.*--no-load-optim"):
        MegatronCheckpoint(folder).open_optimizer()


def megatrons_files(folder):
    return {path: content for path, content in contents(folder).items() if TAKEOVER_DIRECTORY not in path.parts}


def test_saving_to_the_same_directory_leaves_megatrons_files_alone(live):
    folder, command = live
    before, ours = megatrons_files(folder), folder / TAKEOVER_DIRECTORY
    command += " --keep-last-checkpoints 2 --opt-level O4"
    status, said = fp8lm(f"{command} --dry-run")
    assert (status, f"would load {folder}/iter_0000010" in said, ours.exists()) == (0, True, False), said

    status, said = fp8lm(f"{command} --exit-interval 15")  # it saves an iteration that Megatron has too
    assert (status, "taking over Megatron's run at sample 80" in said, kept(ours)) == (0, True, [14, 15]), said
    saved = Checkpoint(ours / "iter_0000015")
    assert saved.parameters["embedding.word_embeddings.weight"].shape == (128, 32)  # Megatron trains its padding
    assert saved.run["state"]["consumed_samples"] == 120

    assert f"resumed at iteration 15 from {ours}" in fp8lm(f"{command} --exit-interval 16")[1]
    assert f"resumed at iteration 15 from {ours}" in fp8lm(f"{command} --exit-interval 16 --ckpt-step 15")[1]
    assert Checkpoint(ours / "iter_0000016").run["megatron"]["consumed_valid_samples"] == VALIDATED

    back = f"{command} --ckpt-step 10"
    assert f"resumed at iteration 10 from {folder}/iter" in fp8lm(f"{back} --exit-interval 11")[1]
    assert (kept(ours), kept(ours, ".abandoned-*")) == ([11], [15, 16, 16])
    assert f"resumed at iteration 11 from {ours}" in fp8lm(f"{back} --exit-interval 12")[1]  # as if requeued
    assert megatrons_files(folder) == before

    (folder / TRACKER).write_text("15")
    assert "further on, at iteration 15" in fp8lm(f"{command} --dry-run")[1]
    for flags in (
        "generate --prompt 1 --max-new-tokens 1",
        f"export-hf --format megatron-lm --output {folder}/../back",
    ):
        assert "further on, at iteration 15" in fp8lm(f"{flags} --load {folder}")[1]


def test_a_flipped_bit_in_a_moment_falls_back_and_renames_nothing(live):
    folder, command = live
    (folder / TRACKER).write_text("15")
    checkpoint = MegatronCheckpoint(folder / "iter_0000015")
    checkpoint.open_optimizer()
    chunk = checkpoint._shards.chunks(["exp_avg.decoder.layers.0.mlp.linear_fc1.weight"])[0]
    content = bytearray((path := checkpoint.directory / chunk.file).read_bytes())
    content[checkpoint._shards._storage(chunk).start] ^= 1
    path.write_bytes(content)
    before = megatrons_files(folder)
    status, said = fp8lm(f"{command} --exit-interval 11")
    assert status == 0 and "fails its checksum" in said and f"from {folder}/iter_0000010" in said, said
    assert megatrons_files(folder) == before


@pytest.mark.parametrize(
    ("flags", "status", "expected"),
    [
        ("--load {0} --finetune --exit-interval 1", 0, "starting at iteration 0 with a new optimizer"),
        ("--load {0} --no-load-optim", 0, "at sample 80\nAdam's moments start from zero"),
        ("--load {0} --iterations-to-skip 3 11 5000", 0, "--iterations-to-skip 3 5000 has no effect on this launch"),
        ("--load {0} --seed 5", 0, "seed was 1234 and is 5"),
        ("--load {0}/iter_0000010 --save {0}", 0, f"saved iteration 11 to {{0}}/{TAKEOVER_DIRECTORY}"),
        ("--load {0} --lr 1e-3", 2, "max_lr was 0.003 and is 0.001"),
        ("--load {0} --save {0} --finetune", 2, "--save it elsewhere"),
    ],
)
def test_the_flags_keep_their_meaning(live, flags, status, expected):
    ended, said = fp8lm(f"{COMMAND} --exit-interval 11 {flags.format(live[0])}")
    assert ended == status and expected.format(live[0]) in said, said


def test_an_export_gives_back_what_was_taken_over(live, tmp_path):
    folder, command = live
    assert fp8lm(f"{command} --exit-interval 12 --eval-iters 1 --eval-interval 4")[0] == 0
    status, said = fp8lm(f"export-hf --load {folder} --output {tmp_path}/back --format megatron-lm")
    assert status == 0, said
    ours = Checkpoint(folder / TAKEOVER_DIRECTORY / "iter_0000012")
    theirs = MegatronCheckpoint(tmp_path / "back/iter_0000012")
    theirs.open_optimizer()
    progress, name = theirs.progress, "embedding.word_embeddings.weight"
    assert (progress.iteration, progress.adam_steps, progress.scheduler["num_steps"]) == (12, ADAM_STEPS + 2, 88)
    assert (progress.consumed_train_samples, progress.consumed_valid_samples) == (96, VALIDATED + 8)
    assert torch.equal(theirs.moment(name, "exp_avg", range(128)), ours.moment(name, "exp_avg"))
    torch.testing.assert_close(theirs.values(name)[-1], ours.values(name).mean(0))  # padding for a larger TP
    assert "resumed at iteration 12" in fp8lm(f"{COMMAND} --load {tmp_path}/back --exit-interval 13")[1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--format megatron-lm", "is Megatron's own checkpoint"),
        ("--format megatron-lm --num-layers 1", "--num-layers 1 needs another --format"),
        ("--megatron-adam fused", "needs --format megatron-lm"),
    ],
)
def test_an_export_refuses_what_would_have_no_effect(root, tmp_path, flags, expected):
    status, said = fp8lm(f"export-hf --load {root}/command --output {tmp_path}/back {flags}")
    assert status == 2 and expected in said, said


def test_megatrons_formats_refuse_a_layer_of_the_users_own(tmp_path):
    spec = "--spec examples.gated_attention GatedLayer"
    assert fp8lm(f"{RUN} {spec} --exit-interval 1 --save {tmp_path}/run")[0] == 0
    for flags in ("--format megatron-lm", "--format megatron-core", f"--format megatron-core {spec}"):
        status, said = fp8lm(f"export-hf --load {tmp_path}/run --output {tmp_path}/back {flags}")
        assert (status, "uses --spec" in said, (tmp_path / "back").exists()) == (2, True, False), said
