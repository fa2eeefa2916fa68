"""The calls of LLVM that turn traced IR into object code, and link that into this process."""

import itertools
import re
import sys
from functools import cache

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from . import counters
from .targets import Target

VERSION = (llvmlite.__version__, llvm.llvm_version_info)
ARM_MODELS = "neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2", "apple-m1"

_library_numbers = itertools.count()  # even a link that fails uses up its library's name


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    # On Arm a core's name would imply features, such as SVE, that the system may have turned off.
    # So there it only chooses the schedule, through an attribute of each function.
    cpu = target.cpu if target.is_x86 else "generic"
    # The small code model reaches constants relative to the instruction pointer, which leaves
    # every general register to the kernel.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu, target.features, reloc="pic", codemodel="small"
    )


def _arm_model(target: Target) -> str:
    """Returns the core for which to schedule, which is the target's own if its model is tested.

    Other models may abort the process at an instruction that they lack, as that of Oryon does, and
    those of in-order cores make the tiles spill.
    """
    if target.cpu in ARM_MODELS:
        return target.cpu
    if target.cpu.startswith("apple"):
        return "apple-m1"
    return "neoverse-v2" if target.has("i8mm") else "neoverse-n1"


def _optimise(module: ir.Module, target: Target) -> llvm.ModuleRef:
    """Runs a few passes that only tidy up, since kernels choose their own vectors and tiles.

    They do their own unrolling too.
    """
    machine = _machine(target)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    source = str(module)
    if not target.is_x86:  # llvmlite has no such attribute
        source = source.replace(") nounwind", f') nounwind "tune-cpu"="{_arm_model(target)}"')
    parsed = llvm.parse_assembly(source, llvm.create_context())
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    if target.is_counted:
        return llvm.parse_assembly(counters.with_counters(str(parsed)), llvm.create_context())
    return parsed


def assembly(module: ir.Module, target: Target) -> str:
    return _machine(target).emit_assembly(_optimise(module, target))


def assembled(text: str, target: Target) -> bytes:
    """Returns object code for assembly, with constants and jump tables moved in among the code."""
    text = re.sub(r"^\s*\.section\s.*$", ".text", text, flags=re.MULTILINE)
    text = text.replace("@feat.00 = 0", "")  # every module defines this for itself
    quoted = text.replace("\\", r"\5C").replace('"', r"\22")
    source = f'target triple = "{target.triple}"\nmodule asm "{quoted}"'
    return _machine(target).emit_object(llvm.parse_assembly(source, llvm.create_context()))


def object_code(module: ir.Module, target: Target) -> bytes:
    """Compiles a module. The small code model needs all of the object to lie within 2 GB.

    JITLink lays sections out together, but llvmlite has it only outside Windows. The older linker
    puts each section anywhere, and silently truncates a distance that is too long. So on Windows
    everything goes into one section.
    """
    if target.is_windows:
        return assembled(assembly(module, target), target)
    return _machine(target).emit_object(_optimise(module, target))


@cache
def _linker() -> llvm.LLJIT:
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


def link(code: bytes, symbol: str, imports: dict[str, int]) -> int:
    """Loads object code for good, and returns the address of `symbol`."""
    library = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(symbol)
    for name, address in imports.items():
        library.import_symbol(name, address)
    tracker = library.link(_linker(), f"{symbol}.{next(_library_numbers)}")
    tracker.detach()  # collecting the tracker would unload the code
    return tracker[symbol]
