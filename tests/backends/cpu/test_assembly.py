"""Every kernel cross-compiles for every target, to vector code that needs no run-time library."""

import dataclasses
import gc
import re

import llvmlite.binding as llvm
import pytest
import torch

from opforge import jit
from opforge.backends.cpu import tuning
from opforge.backends.cpu.gemm import dots, tiles
from opforge.backends.cpu.quantised import tiles as int8_tiles
from opforge.jit import compiler, runtime
from opforge.testing.entries import ENTRIES
from opforge.testing.trials import Trial

TARGETS = {
    **jit.TARGETS,
    # Intel's tuning prefers 256-bit vectors, which must not split ours.
    "intel": dataclasses.replace(jit.TARGETS["avx512"], cpu="sapphirerapids"),
    "zen5": dataclasses.replace(jit.TARGETS["avx512"], cpu="znver5"),
}
VECTOR_REGISTER = {"avx512": "%zmm", "avx2": "%ymm", "neon": ".4s", "generic": "%xmm"}
SCALAR = r"\sv?(add|sub|mul|div|max|fn?m(add|sub)\d+)ss\s|\sf(n?madd|add|sub|mul|div)\s+s\d"
MASKED_STORE = r"vp?maskmov\w+\s+%ymm\d+, %ymm\d+, "  # AMD microcodes it
SPILL = r"[yz]mm\d+, -?\d*\(%rsp\)|\sst[rp]\s+q\d+.*\[sp"  # constants may be read from the stack


@pytest.fixture(params=TARGETS)
def target(request):
    with jit.use_target(TARGETS[request.param]):
        yield TARGETS[request.param]


@pytest.fixture(scope="module")
def specialisations():
    """One of each kernel and routine, for rows, strips and each cell, in float16: the hardest."""
    for entry in ENTRIES.values():
        for case in entry.cases[:2]:
            entry.attempt(Trial(torch.float16), case, "cpu")
    kernels = [each for each in gc.get_objects() if type(each) is jit.kernel]
    chosen = {
        (kernel, *map(dict(variant[1]).get, ("strips", "cell"))): variant
        for kernel in kernels
        if kernel.body.__module__.startswith("opforge.backends.cpu")
        for variant in sorted(
            kernel.specialisations, key=lambda it: (it[0].count(torch.float16), repr(it))
        )
    }
    found = [(kernel, variant) for (kernel, *_), variant in chosen.items()]
    calls = {call: None for kernel, variant in found for call in kernel._module(*variant).callees}
    return found + [(routine, variant) for routine, *variant in calls]


@pytest.mark.parametrize(
    "target",
    [
        it if it in ("avx2", "intel", "neon") else pytest.param(it, marks=pytest.mark.slow)
        for it in TARGETS
    ],
    indirect=True,
)
def test_every_kernel_is_vector_code_without_spills(specialisations, target):
    assert len(specialisations) >= 20
    for function, specialisation in specialisations:
        assembly, name = function.assembly(*specialisation), function.body.__name__
        if function is tiles._multiply and specialisation[0][4] and not target.is_x86:
            continue  # in integers, which are never planned there
        assert foreign_calls(assembly) <= set(runtime.names(target)), name
        assert not re.search(MASKED_STORE, assembly), name
        loops = ["\n".join(lines) for lines in innermost_loops(assembly)]
        if "softmax" in name or "norm" in name:
            assert any(VECTOR_REGISTER[target.name] in loop for loop in loops), name
        # Generic code converts float16 with a dozen constants, and its tails by scalars.
        if target.name != "generic":
            is_by_rows = name == "attention_merge_kernel"  # which finds each row's peak first
            assert is_by_rows or not [loop for loop in loops if re.search(SCALAR, loop)], name
            # A block takes half the registers, and so does widening 4 bits, which waits for memory.
            is_full = (
                name in ("round_rows", "_depthwise_kernel") or ("bits", 4) in specialisation[1]
            )
            # Winograd's transforms have 36 values live, which no CPU has the registers for.
            is_transform = function.body.__module__.endswith(
                ("transforms", "winograd", "winograd_gradient")
            )
            if function is int8_tiles._multiply and not target.is_x86:
                continue  # it widens by hand here; the tile with `sdot` has a test of its own
            spills = [loop for loop in loops if re.search(SPILL, loop)]
            assert is_transform or (is_full and target.lanes < 16) or not spills, name


@pytest.mark.parametrize(
    ("name", "cpu", "extra", "instruction", "count"),
    [
        ("avx2", "znver3", "", "vpmaddwd", 9),
        ("avx2", "alderlake", ",+avxvnni,+fast-dpwssd", "vpdpwssd", 12),
        ("avx512", "skylake-avx512", "", "vpmaddwd", 24),
        ("avx512", "icelake-server", ",+avx512vnni,+fast-dpwssd", "vpdpwssd", 24),
    ],
)
def test_the_integer_tile(name, cpu, extra, instruction, count):
    plain = jit.TARGETS[name]
    with jit.use_target(dataclasses.replace(plain, cpu=cpu, features=plain.features + extra)):
        assembly = tiles._multiply.assembly(
            (*[torch.float32] * 6, torch.uint8), (("pairs", False),)
        )
    loops = ["\n".join(lines) for lines in innermost_loops(assembly)]
    assert count in [loop.count(instruction) for loop in loops]
    assert not [loop for loop in loops if re.search(SPILL, loop)]


@pytest.mark.parametrize(
    ("name", "cpu", "extra", "instruction", "count"),
    [
        ("avx2", "znver3", "", "vpmaddubsw", 8),
        ("avx2", "alderlake", ",+avxvnni", "vpdpbusd", 12),
        ("avx512", "skylake-avx512", "", "vpmaddubsw", 24),
        ("avx512", "icelake-server", ",+avx512vnni", "vpdpbusd", 24),
        ("neon", "generic", ",+dotprod", "sdot", 24),
    ],
)
def test_the_tile_in_8_bits(name, cpu, extra, instruction, count):
    plain, floats = jit.TARGETS[name], (torch.float32,) * 2
    with jit.use_target(dataclasses.replace(plain, cpu=cpu, features=plain.features + extra)):
        assembly = int8_tiles._multiply.assembly(
            (torch.int32, torch.uint8, *floats, torch.uint8, None, None), (("bits", 8),)
        )
    loops = ["\n".join(lines) for lines in innermost_loops(assembly)]
    assert count in [loop.count(instruction) for loop in loops]
    assert not [loop for loop in loops if re.search(SPILL, loop)]


def foreign_calls(assembly, prefix=""):
    """What it calls or jumps to, other than its own labels and our routines."""
    pattern = r"^\s+(?:callq?|jmpq?|bl?)\s+\*?([A-Za-z_][\w.]*)"
    called = set(re.findall(pattern, assembly, re.MULTILINE))
    called -= set(re.findall(r"^([\w.]+):", assembly, re.MULTILINE))
    return {each.removeprefix(prefix) for each in called if not re.search(r"\.[0-9a-f]{32}$", each)}


def on(triple, name):
    return dataclasses.replace(jit.TARGETS[name], triple=triple)


WINDOWS = "x86_64-pc-windows-msvc"


@pytest.mark.parametrize(
    "system",
    [
        on(WINDOWS, "avx2"),
        pytest.param(on("arm64-apple-darwin23.0.0", "neon"), marks=pytest.mark.slow),
        pytest.param(on(WINDOWS, "avx512"), marks=pytest.mark.slow),
        pytest.param(on(WINDOWS, "generic"), marks=pytest.mark.slow),
    ],
    ids=lambda system: f"{system.triple}-{system.name}",
)
def test_every_kernel_needs_only_what_we_supply_on_other_systems(specialisations, system):
    needed = set()
    for function, specialisation in specialisations:
        with jit.use_target(system):
            assembly = function.assembly(*specialisation)
        needed |= foreign_calls(assembly, prefix="_" if "apple" in system.triple else "")
        if system.is_windows and jit.target().is_x86:  # llvmlite has only the host's assembler
            sections = llvm.ObjectFileRef.from_data(compiler.assembled(assembly, system)).sections()
            assert [each.name() for each in sections if each.size()] == [b".text"]
    assert needed | {"__chkstk"} == {*runtime.names(system), "__chkstk"}


def innermost_loops(assembly):
    """The blocks that branch back to their own label."""
    blocks = re.split(r"^(\.LBB\w+):.*$", assembly, flags=re.MULTILINE)[1:]
    for label, body in zip(blocks[::2], blocks[1::2], strict=True):
        if branch := re.search(rf"\s{re.escape(label)}$", body, re.MULTILINE):
            yield body[: branch.end()].splitlines()


@pytest.mark.parametrize("name", ["tile", "dots"])
def test_products_keep_their_sums_in_registers(name, target):
    if target.name == "generic":
        pytest.skip("without a fused multiply-add, a product needs a register more")
    floats = (torch.float32,) * 3
    if name == "tile":
        assembly = tiles._multiply.assembly(
            (*floats, torch.float32, None, None, torch.uint8), (("pairs", False),)
        )
        expected = tuning.tile_rows() * tuning.PANEL_VECTORS
    else:
        assembly, expected = (
            dots._dots.assembly(floats),
            12,
        )

    def multiply_adds(lines):
        return sum(
            bool(re.search("vfmadd|fmla", line)) and VECTOR_REGISTER[target.name] in line
            for line in lines
        )

    loops = [lines for lines in innermost_loops(assembly) if multiply_adds(lines)]
    assert max(map(multiply_adds, loops)) >= expected
    spill = r"\(%rsp\).*mm|mm.*\(%rsp\)|\sq\d+.*\[sp"
    assert not [line for lines in loops for line in lines if re.search(spill, line)]


def test_pairs_are_one_instruction_where_the_cpu_has_it():
    zen5 = dataclasses.replace(TARGETS["zen5"], features=TARGETS["zen5"].features + ",+avx512bf16")
    with jit.use_target(zen5):
        assembly = tiles._multiply.assembly(
            (*[torch.float32] * 4, None, None, torch.uint8), (("pairs", True),)
        )
    hottest = max(innermost_loops(assembly), key=lambda lines: "".join(lines).count("vdpbf16ps"))
    assert "".join(hottest).count("vdpbf16ps") >= 24
    assert "vfmadd" not in assembly
    assert not [line for line in hottest if "(%rsp)" in line and "mm" in line]
