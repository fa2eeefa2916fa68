"""Every private part of Dynamo and AOTAutograd that the back end uses."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config
from torch._dynamo.exc import RestartAnalysis, SkipFrame, TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, ConstantSource, TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext, TracingContext
from torch._ops import OpOverload as Overload
from torch._prims.rng_prims import run_and_save_rng_state
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import PythonMod as _PythonMod

from ..dispatch.planning import Declined

aten = torch.ops.aten
leaves = tree_leaves
remainder = _PythonMod  # of SymPy sizes, with the sign of the divisor

_UNDECLARED_VIEWS = (
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)

decompositions_of = get_decompositions
symbolic_dispatch = enable_python_dispatcher  # without which fakes would fix their sizes

DYNAMO_SIGNALS = RestartAnalysis, SkipFrame  # which are no failures
DEPENDS_ON_DATA = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
INFERENCE_NORM = aten._native_batch_norm_legit_no_training.default
ENCODER_LAYER = torch._transformer_encoder_layer_fwd
PAD = torch._C._nn.pad
GROUPED_MM = torch._grouped_mm
SELF_ATTENTION = torch._native_multi_head_attention
SAVE_GENERATOR = run_and_save_rng_state
NORMS = (
    *(aten.native_layer_norm, aten.native_layer_norm_backward),
    *(aten.native_group_norm, aten.native_group_norm_backward),
    *(aten.native_batch_norm, aten.native_batch_norm_backward, aten._native_batch_norm_legit),
    *(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training),
)


def _needs_no_wrapper(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """Returns whether AOTAutograd would only pass this graph's arguments and results along."""
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    if facts is None or torch.is_grad_enabled():
        return False
    kinds = FakeTensor, torch.Tensor, torch.nn.Parameter, torch.SymInt, int
    return (
        all(type(value) in kinds and getattr(value, "is_cpu", True) for value in inputs)
        and len(graph.graph.find_nodes(op="placeholder")) == len(inputs)
        and len(graph.graph.output_node().args[0]) == len(facts.output_info)  # type: ignore[arg-type]
        and not any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        and all(info.output_type.name == "non_alias" for info in facts.output_info)
        and all(
            type(meta).__name__ == "PlainTensorMeta" for meta in facts.subclass_fw_graph_out_meta
        )
        and facts.grad_enabled_mutation is None
    )


def written_and_viewed_inputs(graph: Graph) -> list[Any]:
    """Returns the inputs that a forward pass changes in place, and also returns a view of."""
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    if facts is None:
        return []
    inputs = graph.find_nodes(op="placeholder")[len(facts.tokens) :]
    viewed = [
        info.base_idx for info in facts.output_info if info.output_type.name == "alias_of_input"
    ]
    return [inputs[index] for index in viewed if facts.input_info[index].mutates_data]


def through_autograd(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    decompositions: Any,
    prepare: Callable[[Graph], None],
    protect: Callable[[GraphModule, int], None],
    forward: Callable[[GraphModule], Any],
    backward: Callable[[GraphModule], Any],
) -> Callable[..., Any]:
    """Traces the module to functional graphs of aten operators, and compiles each pass.

    Their only writes are final copies into inputs. `prepare` gets the whole graph first. If that is
    split into two passes, `protect` gets the forward one, and the index of its first saved output.
    """
    # These take a third of a second to import, which a replayed recording has no need to spend.
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    direct = []

    def for_inference(graph: GraphModule, _: Any) -> Any:
        prepare(graph.graph)
        compiled = forward(graph)
        if _needs_no_wrapper(graph, inputs):  # which takes as long as a small model does
            direct.append(lambda *args: compiled(args))
        return compiled

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        prepare(joint.graph)
        passes = min_cut_rematerialization_partition(joint, *args, **kwargs)
        protect(passes[0], kwargs["num_fwd_outputs"])
        return passes

    wrapped = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=lambda graph, _: forward(graph),
        bw_compiler=lambda graph, _: backward(graph),
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )(module, inputs)
    return direct[0] if direct else wrapped


def functional_graph(
    function: Callable[..., Any], mode: Any, inputs: Sequence[Any], decompositions: Any
) -> GraphModule:
    """Traces a function of fakes to a graph like AOTAutograd's for inference, in half its time."""

    def with_changes(*args: Any) -> tuple[Any, dict[int, Any]]:
        outputs = function(*args)
        tensors = {index: arg for index, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        if any(torch._functionalize_has_metadata_mutation(x.elem) for x in tensors.values()):  # type: ignore[attr-defined]
            raise Declined("the graph changes the shape or the strides of an input")
        is_changed = torch._functionalize_has_data_mutation  # type: ignore[attr-defined]
        return outputs, {index: x for index, x in tensors.items() if is_changed(x.elem)}  # type: ignore[attr-defined]

    def with_final_copies(*args: Any) -> Any:
        outputs, changes = dispatch_functionalize(with_changes, FunctionalTensorMode())(*args)
        for index, values in changes.items():
            args[index].copy_(values)
        return outputs

    with mode, symbolic_dispatch():
        module = make_fx(with_final_copies, decompositions, record_module_stack=False)(*inputs)
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta.setdefault("val", value)  # which a plain int lacks
    module.graph.eliminate_dead_code()
    return module


def check_mode(mode: str) -> None:
    """Raises PyTorch's own error unless `torch.compile` has this mode."""
    torch._inductor.list_mode_options(mode)


def guard_storage_offsets(module: GraphModule) -> None:
    """Has Dynamo trace again for an input with another offset, which it otherwise ignores."""
    for node in module.graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        fake = node.meta.get("example_value")
        if not argument or argument.pass_arg_as_tensor or not isinstance(fake, FakeTensor):
            continue
        if fake.layout is torch.strided and type(fake.storage_offset()) is int:
            offset = TensorPropertySource(argument.source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def guard_every_tensor() -> None:
    """Stops torch 2.11 from skipping a weight's guard while its dict is unchanged.

    Kernels trust that layout. The settings are read after the back end has returned, so they
    have to stay.
    """
    if torch.__version__ < "2.12":
        config.use_recursive_dict_tags_for_guards = False
        config.skip_tensor_guards_with_matching_dict_tags = False


def guard_by_attribute(module: GraphModule, kind: type, attribute: str) -> None:
    """Guards the inputs of a tensor subclass by one attribute, which sums up their metadata.

    Dynamo's own guards call `__tensor_flatten__` twice for each, in Python, in every call.
    """
    found = [node.meta["grapharg"] for node in module.graph.nodes if "grapharg" in node.meta]
    sources = dict.fromkeys(argument.source for argument in found if type(argument.example) is kind)
    if not sources or not (context := TracingContext.try_get()):
        return

    def is_slow(guard: Any) -> bool:
        source = guard.originating_source
        if type(source).__name__ == "SubclassAttrListSource":
            return source.base in sources
        return source in sources and guard.create_fn_name() == "TENSOR_SUBCLASS_METADATA_MATCH"

    guards: Any = context.guards_context.dynamo_guards
    kept = [guard for guard in guards if not is_slow(guard)]
    guards.__init__()  # torch 2.11 has no `clear`
    guards.update(
        kept,
        [AttrSource(base, attribute).make_guard(GuardBuilder.EQUALS_MATCH) for base in sources],
    )


_first_floats: dict[tuple[Any, str], float] = {}  # by the frame, and the way to reach each
_fixed_symbols: set[str] = set()  # for the trace that is under way


def fix_steady_floats(module: GraphModule) -> None:
    """Has Dynamo trace again with each float as a constant, unless it was seen with another value.

    Under `dynamic=True`, even a norm's epsilon is otherwise a float64 tensor that every call makes.
    """
    frame = getattr(CompileContext.current_compile_id(), "frame_id", None)
    restarts = False
    for node in module.graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        if not (argument and argument.pass_arg_as_tensor and isinstance(number, torch.SymFloat)):
            continue
        name = str(number.node._expr)
        value = number.node.hint
        is_steady = _first_floats.setdefault((frame, repr(argument.source)), value) == value
        if is_steady and not (
            config.assume_static_by_default or TensorifyState.should_specialize(name)
        ):
            TensorifyState.specialize(name)
            _fixed_symbols.add(name)
            restarts = True
    if restarts:
        raise TensorifyScalarRestartAnalysis


def release_floats() -> None:
    """Ends `fix_steady_floats`, or Dynamo would keep its floats constant in every later trace."""
    TensorifyState.force_specializations -= _fixed_symbols
    _fixed_symbols.clear()


class Boxed:
    """A function that takes one list of arguments, and may empty it so that they can be freed."""

    def __init__(self) -> None:
        self._boxed_call = True  # on the instance, where a wrapper copies it from


def new_symbols(examples: Sequence[int]) -> tuple[Any, list[Any]]:
    """Returns a new mode for fakes, and a `SymInt` of that mode for each of these sizes."""
    environment = ShapeEnv()
    symbols = []
    for index, example in enumerate(examples):
        symbol = environment.create_symbol(example, ConstantSource(f"s{index}"), DimDynamic.DYNAMIC)
        symbols.append(environment.create_symintnode(symbol, hint=example))
    return FakeTensorMode(shape_env=environment), symbols


def new_fake(mode: Any, shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> Any:
    meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if type(offset) is not int or offset:
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        meta = meta.new_empty(last + 1).as_strided(shape, strides, offset)
    return FakeTensor(mode, meta, torch.device("cpu"))


def mode_of(fake: Any) -> Any:
    """Returns the mode under which new tensors are fakes like this one."""
    return fake.fake_mode


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Returns whether it is of a subclass that handles operators itself, such as `DTensor`."""
    return is_traceable_wrapper_subclass(tensor)


def schema_name(overload: Any) -> str:
    """Returns an overload's name without its namespace, such as "mm" or "gru.input"."""
    return overload.name().partition("::")[2]


def is_mutating(target: Any) -> bool:
    return isinstance(target, Overload) and target._schema.is_mutable


def may_alias(target: Any) -> bool:
    """Returns whether a result may share memory with the first argument."""
    return target in _UNDECLARED_VIEWS or (isinstance(target, Overload) and target.is_view)


def hides_alias(target: Any) -> bool:
    """Returns whether autograd takes the result of this view for a tensor of its own."""
    return target in _UNDECLARED_VIEWS or target is aten.detach.default


def by_name(overload: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Returns all of a call's arguments by name, in order and with the defaults."""
    defaults = {argument.name: argument.default_value for argument in overload._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def size_parameters(overload: Any) -> list[str]:
    """Returns the names of an operator's parameters that are sizes, and no operands."""
    if overload.overloadpacket is aten.arange:
        return ["end"]
    return re.findall(r"SymInt\S* (\w+)", str(overload._schema))


def conditions_on(symbols: Mapping[Any, Any]) -> list[Any]:
    """Returns what tracing has assumed about some SymPy symbols, given the `SymInt` of each."""
    if not symbols:
        return []
    environment = next(iter(symbols.values())).node.shape_env
    conditions = []
    for symbol in symbols:
        bounds = environment.var_to_range[symbol]
        if bounds.lower.is_Integer:
            conditions.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
        if bounds.upper.is_Integer:
            conditions.append(sympy.Le(symbol, bounds.upper, evaluate=False))
    conditions += map(
        environment.replace, dict.fromkeys(guard.expr for guard in environment.guards)
    )
    return [condition for condition in conditions if condition.free_symbols & symbols.keys()]
