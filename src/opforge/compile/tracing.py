"""Every private part of Dynamo and AOTAutograd that the back end uses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame, TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import CompileContext, TracingContext
from torch._ops import OpOverload as Overload
from torch._prims.rng_prims import run_and_save_rng_state
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import Graph, GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

aten, leaves = torch.ops.aten, tree_leaves

_UNDECLARED_VIEWS = (
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)

decompositions_of = get_decompositions
symbolic_dispatch = enable_python_dispatcher  # without which fakes would fix their sizes
has_autocast = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast

DYNAMO_SIGNALS = RestartAnalysis, SkipFrame  # which are no failures
DEPENDS_ON_DATA = DataDependentOutputException, DynamicOutputShapeException
INFERENCE_NORM = aten._native_batch_norm_legit_no_training.default
ENCODER_LAYER = torch._transformer_encoder_layer_fwd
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
    """Whether AOTAutograd would only pass the arguments and the results of this graph along."""
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    if facts is None or torch.is_grad_enabled():
        return False
    kinds = FakeTensor, torch.Tensor, torch.nn.Parameter, torch.SymInt, int
    return (
        all(type(each) in kinds and getattr(each, "is_cpu", True) for each in inputs)
        and len(graph.graph.find_nodes(op="placeholder")) == len(inputs)
        and len(graph.graph.output_node().args[0]) == len(facts.output_info)  # type: ignore[arg-type]
        and not any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        and all(each.output_type.name == "non_alias" for each in facts.output_info)
        and all(
            type(each).__name__ == "PlainTensorMeta" for each in facts.subclass_fw_graph_out_meta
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
        each.base_idx for each in facts.output_info if each.output_type.name == "alias_of_input"
    ]
    return [inputs[place] for place in viewed if facts.input_info[place].mutates_data]


def through_autograd(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    decompositions: Any,
    prepare: Callable[[Graph], None],
    forward: Callable[[GraphModule], Any],
    backward: Callable[[GraphModule], Any],
) -> Callable[..., Any]:
    """Traces the module to functional graphs of aten operators, and compiles each pass.

    `prepare` gets the whole graph first, before it is split into the two passes.
    """
    direct = []

    def for_inference(graph: GraphModule, _: Any) -> Any:
        prepare(graph.graph)
        compiled = forward(graph)
        if _needs_no_wrapper(graph, inputs):  # which takes as long as a small model does
            direct.append(lambda *args: compiled(args))
        return compiled

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        prepare(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    wrapped = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=lambda graph, _: forward(graph),
        bw_compiler=lambda graph, _: backward(graph),
        partition_fn=partition,
        decompositions=decompositions,
    )(module, inputs)
    return direct[0] if direct else wrapped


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
    """Kernels trust a weight's layout, but torch 2.11 skips its guard while its dict is unchanged.

    The settings are read after the back end has returned, so they have to stay.
    """
    if torch.__version__ < "2.12":
        config.use_recursive_dict_tags_for_guards = False
        config.skip_tensor_guards_with_matching_dict_tags = False


def guard_by_attribute(module: GraphModule, kind: type, attribute: str) -> None:
    """For inputs of a tensor subclass whose metadata this one attribute sums up.

    Dynamo's own guards call `__tensor_flatten__` twice for each, in Python, in every call.
    """
    found = [each.meta["grapharg"] for each in module.graph.nodes if "grapharg" in each.meta]
    sources = dict.fromkeys(each.source for each in found if type(each.example) is kind)
    if not sources or not (context := TracingContext.try_get()):
        return

    def is_slow(guard: Any) -> bool:
        source = guard.originating_source
        if type(source).__name__ == "SubclassAttrListSource":
            return source.base in sources
        return source in sources and guard.create_fn_name() == "TENSOR_SUBCLASS_METADATA_MATCH"

    guards: Any = context.guards_context.dynamo_guards
    kept = [each for each in guards if not is_slow(each)]
    guards.__init__()  # torch 2.11 has no `clear`
    guards.update(
        kept,
        [AttrSource(each, attribute).make_guard(GuardBuilder.EQUALS_MATCH) for each in sources],
    )


_first_floats: dict[tuple[Any, str], float] = {}  # by the frame, and the way to reach each
_fixed_symbols: set[str] = set()  # for the trace that is under way


def fix_steady_floats(module: GraphModule) -> None:
    """Has Dynamo trace again with each float as a constant, unless it was seen with another value.

    Under `dynamic=True`, even a norm's epsilon is otherwise a float64 tensor that every call makes.
    """
    frame, restarts = getattr(CompileContext.current_compile_id(), "frame_id", None), False
    for node in module.graph.find_nodes(op="placeholder"):
        argument, fake = node.meta.get("grapharg"), node.meta.get("example_value")
        number = getattr(fake, "item_memo", None)
        if not (argument and argument.pass_arg_as_tensor and isinstance(number, torch.SymFloat)):
            continue
        name, value = str(number.node._expr), number.node.hint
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
    """Dynamo would otherwise keep them constant in every later trace."""
    TensorifyState.force_specializations -= _fixed_symbols
    _fixed_symbols.clear()


class Boxed:
    """Its call takes one list of arguments, and empties it, so that they can be freed."""

    def __init__(self) -> None:
        self._boxed_call = True  # on the instance, where a wrapper copies it from


def mode_of(fake: Any) -> Any:
    """Under it, new tensors are fakes like this one."""
    return fake.fake_mode


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Returns whether it is of a subclass that handles operators itself, such as `DTensor`."""
    return is_traceable_wrapper_subclass(tensor)


def schema_name(overload: Any) -> str:
    """Such as "mm" or "gru.input"."""
    return overload.name().partition("::")[2]


def writes(target: Any) -> bool:
    return isinstance(target, Overload) and target._schema.is_mutable


def may_alias(target: Any) -> bool:
    """Whether a result may share memory with the first argument."""
    return target in _UNDECLARED_VIEWS or (isinstance(target, Overload) and target.is_view)


def hides_alias(target: Any) -> bool:
    """Returns whether autograd takes the result of this view for a tensor of its own."""
    return target in _UNDECLARED_VIEWS or target is aten.detach.default


def by_name(overload: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """All of a call's arguments, with the defaults."""
    parameters = overload._schema.arguments
    given = {each.name: value for each, value in zip(parameters, args, strict=False)} | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def as_function(symbols: Sequence[Any], expressions: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    """From the values of the symbols to those of the expressions."""
    text = PythonPrinter().doprint
    source = f"lambda {', '.join(map(text, symbols))}: [{', '.join(map(text, expressions))}]"
    return eval(source, {"math": math, "torch": torch})
