"""What can be shown of the CUDA kernels without a GPU, beyond their equality with the reference."""

import os
import re
import struct
import subprocess
import sys

import pytest

from csrc import toolchain
from tests.fp8.kernels import builds
from tests.fp8.kernels.specialised_cases import CASES

KERNELS = {
    name
    for source in toolchain.SOURCES.glob("cuda/**/*.cu*")
    for name in re.findall(r"__global__ void __launch_bounds__\(.*?\)\s+(\w+)\(", source.read_text())
}
WRITE_NO_FP8 = {"row_squares", "transpose_bytes", "rotate", "rotate_any", "fp4_pack", "fp4_estimate", "cross_entropy"}
WRITE_NO_FP8 |= {"head_norm_backward", "permute", "gate_backward"}
APPROXIMATE = {"produce", "produce_any", "produce_patches", "fp4_estimate", "cross_entropy"}  # exponentials, powers
# The length of each specialised kernel's sm_90 code, all branches included, about 5% above what nvcc 13.0 makes.
# A thread has 64 elements in `produce_patches`, 32 in the sums and 16 in the norms, so accumulation has 21 an element.
BUDGETS = {
    "accumulate_tiles": 650,
    "add_norm_row<false>": 1000,
    "add_norm_row<true>": 1050,
    "norm_backward_rows<BF16>": 1470,
    "norm_backward_rows<E4M3>": 1550,
    "produce_patches<Activate<GELU, BF16>>": 2870,
    "produce_patches<Activate<GELU, E4M3>>": 2670,
    "produce_patches<Activate<GELU_TANH, BF16>>": 2470,
    "produce_patches<Activate<GELU_TANH, E4M3>>": 2260,
    "produce_patches<Activate<SWIGLU, BF16>>": 3090,
    "produce_patches<Activate<SWIGLU, E4M3>>": 2550,
    "produce_patches<ActivateBackward<GELU, BF16>>": 2830,
    "produce_patches<ActivateBackward<GELU, E4M3>>": 2990,
    "produce_patches<ActivateBackward<GELU_TANH, BF16>>": 2560,
    "produce_patches<ActivateBackward<GELU_TANH, E4M3>>": 2720,
    "produce_patches<ActivateBackward<SWIGLU, BF16>>": 2900,
    "produce_patches<ActivateBackward<SWIGLU, E4M3>>": 3200,
    "produce_patches<Recast<BF16>>": 1880,
    "produce_patches<Recast<E4M3>>": 1710,
    "produce_patches<Renormalize<BF16>>": 1880,
    "produce_patches<Renormalize<E4M3>>": 2040,
    "produce_patches<RotateBackward>": 2200,
    "reduce_tiles": 470,
}


def name_in(symbol):
    (name,) = (name for name in KERNELS if re.search(f"{len(name)}{name}[EI]", symbol))
    return name


def test_no_kernel_spills_or_uses_local_memory_on_any_architecture():
    _, cuda = builds.compilers()
    entry = r"entry function '(\w+)' for 'sm_(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
    seen = set()
    for unit, built in zip(cuda.units(), toolchain.compile_units(cuda.units()), strict=True):
        found = re.findall(entry, built.with_suffix(".log").read_text(), re.S)
        assert {sm for _, sm, _, _ in found} == set(cuda.architectures_of(unit.source))
        assert [(symbol, sm) for symbol, sm, *sizes in found if sizes != ["0", "0"]] == []
        seen |= {name_in(symbol) for symbol, *_ in found}
    assert seen == KERNELS


def _instruction_counts(built):
    """Of each kernel in an object's first cubin, which is an ELF file with a section of code for each."""
    data = built.read_bytes()
    cubin = data[data.index(b"\x7fELF", 1) :]
    (table,), (size, count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    for name_at, _, length in sections:
        name = cubin[sections[names][1] + name_at :].partition(b"\0")[0].decode()
        if name.startswith(".text."):
            yield builds.kernel_name(toolchain.run(["c++filt", name.removeprefix(".text.")]).strip()), length // 16


def test_the_specialised_kernels_stay_within_their_instruction_budgets():
    _, cuda = builds.compilers()
    units = [unit for unit in cuda.units() if unit.source.parent.name == "specialised"]
    assert cuda.architectures_of(units[0].source)[0].startswith("90")
    counts = {
        name.removeprefix("specialised::"): count
        for built in toolchain.compile_units(units)
        for name, count in _instruction_counts(built)
    }
    assert counts.keys() == BUDGETS.keys() == CASES.keys(), counts
    assert {name: count for name, count in counts.items() if count > BUDGETS[name]} == {}


def test_kernels_move_16_bytes_at_a_time_and_convert_in_hardware():
    """Each file is read as built for the oldest GPU that has FP8 conversions and runs it."""
    _, cuda = builds.compilers()
    units = []
    for unit in cuda.units():
        sm = next(name for name in cuda.architectures_of(unit.source) if name != "80")
        units.append(toolchain.Unit(unit.source, (*cuda.nvcc, *toolchain.NVCC_FLAGS, f"-arch=compute_{sm}", "-ptx")))
    ptx = "".join(path.read_text() for path in toolchain.compile_units(units))
    bodies = [(name_in(body.partition("(")[0]), body) for body in ptx.split(".entry ")[1:]]
    assert {name for name, _ in bodies} == KERNELS
    for name, body in bodies:  # an address that was read from a table is generic, not known to be global
        if name == "decide":  # a few scalars
            continue
        wide = r"v[24]\.[ubf]32" if name == "produce_patches" else r"v4\.[ubf]32"  # a patch is eight values wide
        assert re.search(rf"ld(\.global\S*)?\.({wide}|v2\.[ub]64)", body), name
        assert name == "row_squares" or re.search(rf"st(\.global\S*)?\.({wide}|v2\.[ub]64)", body), name
        assert name in WRITE_NO_FP8 or "cvt.rn.satfinite.e4m3x2.f32" in body, name
        assert not re.search(r"atom\S*\.add|red\S*\.add", body), name  # their order would change from run to run
        assert name in APPROXIMATE or not re.search(r"\.(approx|ftz)\.", body), name
        assert name == "fp4_estimate" or not re.search(r"\b(mul|add|sub)\.f32", body), name  # ptxas may fuse these


def test_the_kernels_are_clean_under_the_address_and_undefined_behaviour_sanitisers():
    cxx, _ = builds.compilers()
    preloaded = [toolchain.run([*cxx, f"-print-file-name={name}"]).strip() for name in ("libasan.so", "libstdc++.so")]
    if not os.path.isabs(preloaded[0]):
        pytest.fail(f"{cxx[0]} has no libasan: install it, or set CXX to a GCC that has")
    options = "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:quarantine_size_mb=16:symbolize=0"
    done = subprocess.run(
        [sys.executable, "-m", "tests.fp8.kernels.sanitized", builds.shim_module(sanitized=True)],
        cwd=toolchain.SOURCES.parent,
        env={**os.environ, "LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": options, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert "every case passed" in done.stdout, done.stderr[-4000:]
    assert "heap-buffer-overflow" in done.stderr
