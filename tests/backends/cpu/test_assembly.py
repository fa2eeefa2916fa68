"""Every kernel cross-compiles for every target, to vector code that needs no run-time library."""

import dataclasses
import gc
import re
import shutil
import subprocess

import llvmlite.binding as llvm
import machines
import pytest
import torch

from opforge import jit
from opforge.backends.cpu.attention.decoding_tiles import DecodingTile
from opforge.backends.cpu.gemm.dots import add_dots
from opforge.backends.cpu.gemm.microkernels.int8 import multiply_int8_tiles
from opforge.backends.cpu.gemm.microkernels.record import Instruction, MicroKernel
from opforge.backends.cpu.gemm.microkernels.register_tile import multiply_tiles
from opforge.backends.cpu.gemm.microkernels.table import exact_int8, select
from opforge.backends.cpu.gemm.packing import word_dtype
from opforge.jit import compiler, executor, runtime
from opforge.testing.entries import ENTRIES
from opforge.testing.trials import Trial

TARGETS = {
    **jit.TARGETS,
    # Intel's tuning prefers 256-bit vectors, which must not split ours.
    "intel": dataclasses.replace(jit.TARGETS["avx512"], cpu="sapphirerapids"),
    "zen5": dataclasses.replace(jit.TARGETS["avx512"], cpu="znver5"),
    # LLVM aborts if a core's model lacks one of our instructions.
    **{
        core: jit.targets_of(dataclasses.replace(described, core=core, triple=machines.ARM_LINUX))[
            "neon"
        ]
        for core, described in zip(
            compiler.ARM_MODELS,
            (machines.GRAVITON_2, *[machines.GRAVITON_4] * 3, machines.APPLE_M2),
            strict=True,
        )
    },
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
    """One of each kernel, for rows, strips and each cell, in float16: the hardest."""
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
    return [(kernel, variant) for (kernel, *_), variant in chosen.items()]


def retargeted(constant):
    """Returns the current target's counterpart of a micro-kernel, a tile or an instruction."""
    if isinstance(constant, DecodingTile):
        return DecodingTile.of(*constant)
    if isinstance(constant, MicroKernel):
        if constant.kind == "int8_exact":
            return exact_int8()
        return select(constant.instruction.left_dtype)._replace(weights=constant.weights)
    if isinstance(constant, Instruction):
        return select(constant.left_dtype).instruction
    return constant


def assemblies(specialisations):
    """Yields each kernel, and once each routine that those call, with its constants and code."""
    waiting = [
        (kernel, dtypes, tuple((name, retargeted(value)) for name, value in constants))
        for kernel, (dtypes, constants) in specialisations
    ]
    for function, dtypes, constants in waiting:
        module = function._module(dtypes, constants)
        waiting += [callee for callee in module.callees if callee not in waiting]
        yield function, dict(constants), compiler.assembly(module, jit.target())


@pytest.mark.parametrize(
    "target",
    [
        it if it in ("avx2", "intel", "neoverse-v2") else pytest.param(it, marks=pytest.mark.slow)
        for it in TARGETS
    ],
    indirect=True,
)
def test_every_kernel_is_vector_code_without_spills(specialisations, target):
    assert len(specialisations) >= 20
    for function, constants, assembly in assemblies(specialisations):
        name = function.body.__name__
        if function in (multiply_tiles, multiply_int8_tiles) and "emulated" in repr(constants):
            continue  # whose speed nobody relies on
        assert foreign_calls(assembly) <= set(runtime.names(target)), name
        assert not re.search(MASKED_STORE, assembly), name
        loops = ["\n".join(lines) for lines in innermost_loops(assembly)]
        if "softmax" in name or "norm" in name:
            assert any(VECTOR_REGISTER[target.name] in loop for loop in loops), name
        # Generic code converts float16 with a dozen constants, and its tails by scalars.
        if target.name != "generic":
            # The first finds each row's peak, and the second reads a strided query singly.
            has_scalars = name in ("attention_merge_kernel", "decoding_kernel")
            assert has_scalars or not [loop for loop in loops if re.search(SCALAR, loop)], name
            # A block takes half the registers, and so does widening 4 bits, which waits for memory.
            is_full = name in ("round_rows", "_depthwise_kernel") or "int4" in repr(constants)
            # Three decoding queries need all 16 registers of AVX2, and LLVM spills a sum.
            is_full |= name == "attend_to_block" and target.registers == 16
            # Winograd's transforms have 36 values live, which no CPU has the registers for.
            is_transform = function.body.__module__.endswith(
                ("transforms", "winograd", "winograd_gradient")
            )
            spills = [loop for loop in loops if re.search(SPILL, loop)]
            assert is_transform or (is_full and target.lanes < 16) or not spills, name


def tile_assembly(dtype):
    """Returns the code of the current target's micro-kernel for this dtype."""
    kernel, floats = select(dtype), torch.float32
    if kernel.weights:
        dtypes = (
            torch.int32,
            None,
            None,
            kernel.instruction.right_dtype,
            floats,
            floats,
            torch.uint8,
        )
        return multiply_int8_tiles.assembly(dtypes, (("kernel", kernel),))
    words, scales = word_dtype(kernel.kr), floats if kernel.fallback else None
    constants = {"instruction": kernel.instruction, "mr": kernel.mr, "is_column_major": False}
    dtypes = words, words, floats, floats, scales, scales, torch.uint8
    return multiply_tiles.assembly(dtypes, tuple(constants.items()))


@pytest.mark.parametrize(
    ("name", "cpu", "extra", "dtype", "instruction", "count"),
    [
        ("avx512", "znver5", ",+avx512bf16", torch.bfloat16, "vdpbf16ps", 24),
        ("avx2", "znver3", "", torch.int16, "vpmaddwd", 9),
        ("avx2", "alderlake", ",+avxvnni,+fast-dpwssd", torch.int16, "vpdpwssd", 12),
        ("avx512", "skylake-avx512", "", torch.int16, "vpmaddwd", 24),
        ("avx512", "icelake-server", ",+avx512vnni,+fast-dpwssd", torch.int16, "vpdpwssd", 24),
        ("avx2", "znver3", "", torch.int8, "vpmaddubsw", 8),
        ("avx2", "alderlake", ",+avxvnni", torch.int8, "vpdpbusd", 12),
        ("avx512", "skylake-avx512", "", torch.int8, "vpmaddubsw", 24),
        ("avx512", "icelake-server", ",+avx512vnni", torch.int8, "vpdpbusd", 24),
        ("neon", "cortex-a53", "", torch.int8, "sadalp", 12),
        ("neon", "oryon-1", ",+dotprod,+i8mm", torch.int8, "smmla", 48),
        ("neon", "neoverse-n1", ",+dotprod", torch.int8, "sdot", 64),
        ("neon", "neoverse-v2", ",+dotprod,+i8mm", torch.int8, "smmla", 48),
    ],
)
def test_each_dot_product_fills_a_tile_without_spills(name, cpu, extra, dtype, instruction, count):
    plain = jit.TARGETS[name]
    with jit.use_target(dataclasses.replace(plain, cpu=cpu, features=plain.features + extra)):
        assembly = tile_assembly(dtype)
    loops = ["\n".join(lines) for lines in innermost_loops(assembly)]
    assert count in [loop.count(instruction) for loop in loops]
    assert not [loop for loop in loops if re.search(SPILL, loop) or "vfmadd" in loop]


MCA = shutil.which("llvm-mca-22")


@pytest.mark.skipif(not MCA, reason="needs LLVM 22's llvm-mca, as in conda-forge's llvm-tools")
@pytest.mark.parametrize(
    ("described", "hidden", "dtype", "instruction", "per_cycle"),
    [
        (machines.GRAVITON_2, (), torch.float32, "fmla", 2),
        (machines.GRAVITON_2, (), torch.int8, "sdot", 2),
        (machines.GRAVITON_2, ["dotprod"], torch.int8, "smull", 1),
        (machines.GRAVITON_4, (), torch.float32, "fmla", 4),
        (machines.GRAVITON_4, (), torch.int8, "smmla", 4),
        (machines.GRAVITON_4, ["i8mm"], torch.int8, "sdot", 4),
        (machines.GRAVITON_4, ["i8mm", "dotprod"], torch.int8, "smull", 2),
    ],
)
def test_arm_tiles_are_near_the_peak_of_llvms_models(
    described, hidden, dtype, instruction, per_cycle
):
    """A model's count of cycles is no timing: it is the same on every host. `-s` prints it."""
    described = dataclasses.replace(described, features=described.features.difference(hidden))
    with jit.use_target(jit.targets_of(described)["neon"]):
        assembly = tile_assembly(dtype)
    loops = ["\n".join(lines) for lines in innermost_loops(assembly)]
    loop = max(
        loops,
        key=lambda loop: (
            len(set(re.findall(rf"{instruction}\s+v\d+", loop))),
            loop.count(instruction),
        ),
    )
    command = MCA, "-mtriple=aarch64", f"-mcpu={described.core}", "-iterations=200"
    report = subprocess.run(command, input=loop, text=True, capture_output=True, check=True).stdout
    cycles = int(re.search(r"Total Cycles: +(\d+)", report)[1]) / 200
    share = loop.count(instruction) / per_cycle / cycles
    print(f"{described.core} {instruction}: {share:.1%}")
    assert share >= 0.85 and not re.search(SPILL, loop)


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
    specialisations = [*specialisations, (executor.execute, ((torch.int64,) * 2, ()))]
    with jit.use_target(system):
        compiled = [assembly for *_, assembly in assemblies(specialisations)]
    for assembly in compiled:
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
    if name == "tile":
        kernel = select(torch.float32)
        assembly, expected = tile_assembly(torch.float32), kernel.mr * kernel.nr // target.lanes
    else:
        assembly, expected = add_dots.assembly((torch.float32,) * 3), 12

    def multiply_adds(lines):
        return sum(
            bool(re.search("vfmadd|fmla", line)) and VECTOR_REGISTER[target.name] in line
            for line in lines
        )

    loops = [lines for lines in innermost_loops(assembly) if multiply_adds(lines)]
    assert max(map(multiply_adds, loops)) >= expected
    spill = r"\(%rsp\).*mm|mm.*\(%rsp\)|\sq\d+.*\[sp"
    assert not [line for lines in loops for line in lines if re.search(spill, line)]
