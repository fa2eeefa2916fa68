"""Every private torch call above the kernels, in one place to check against a new torch.

If torch lacks one of these names, `is_transformed()` is always true. That sends every call to
PyTorch or to the reference, so only the names that those two routes need have a substitute.
"""

import ctypes
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial, reduce
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad, profiler
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])

# These private names are looked up where they are used. `_private` adds the rest to the list.
_names = [
    "autograd.forward_ad._current_level",
    "autograd.profiler._is_profiler_enabled",
    "Tensor._is_zerotensor",
    "Tensor._make_wrapper_subclass",
    "nn.TransformerEncoderLayer._sa_block",
    "nn.TransformerEncoderLayer._ff_block",
    "UntypedStorage._cdata",
    "library.Library._destroy",
    "library.get_kernel",
    "nn.RNNBase._update_flat_weights",
    "_C._functorch.TransformType",
    "_C._functorch.get_interpreter_stack",
    "_C._functorch.CVmapInterpreterPtr",
    "_C._FunctionBase._sequence_nr",
    "_C._SDPBackend.MATH",
    "_C.DispatchKey.CPU",
    "_C.DispatchKey.AutogradCPU",
    "_C.DispatchKeySet.raw_repr",
]


def _find(name: str, substitute: Any = None) -> Any:
    with suppress(AttributeError):
        return operator.attrgetter(name)(torch)
    return substitute


def _private(name: str, substitute: Any = None) -> Any:
    """Returns a private name of torch or else the substitute, and notes that we rely on it."""
    _names.append(name)
    return _find(name, substitute)


def describe_missing() -> str | None:
    """Returns a sentence that names what this torch lacks, or None if it lacks nothing."""
    missing = ", ".join(f"torch.{name}" for name in _names if _find(name) is None)
    return f"torch {torch.__version__} has no {missing}" if missing else None


def _requires_grad(*args: Any) -> bool:
    return any(
        _requires_grad(*arg) if isinstance(arg, list | tuple) else getattr(arg, "requires_grad", 0)
        for arg in args
    )


_functorch_is_active = _private("_C._are_functorch_transforms_active")
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 0)
_has_function_modes = _private("_C._is_torch_function_mode_enabled", lambda: False)
_function_modes = _private("overrides._get_current_function_mode_stack", list)
is_tracing = _private("_C._is_tracing", lambda: False)
_any_requires_grad = _private("_C._any_requires_grad", _requires_grad)
has_storage = _private("_C._has_storage")
_is_functional = _private("_is_functional_tensor")
use_count_at = _private("_C._storage_Use_Count")  # takes the address of a storage's C++ object
_unsafe_view = _private("ops.aten._unsafe_view.default", torch.reshape)
_attention_choice = _private("_fused_sdp_choice")
profiler_range = _private("_C._profiler._RecordFunctionFast")

# Takes ("mkldnn", operation). `set_float32_matmul_precision` and every wider setting show in it.
float32_precision = _private("_C._get_fp32_precision_getter")
is_onednn_enabled = _private("_C._get_mkldnn_enabled")
# Takes (shape, strides, dtype), and skips the dispatcher.
empty_strided = _private("_C._dynamo.guards._empty_strided_cpu")
_set_frame_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy")
_FrameStrategy = _private("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP_FRAME = _private("_C._dynamo.eval_frame._FrameAction.SKIP")

FUNCTORCH_KEY = "FuncTorchDynamicLayerFrontMode"  # the first that a call under torch.func meets
_KEY = _private("_C.DispatchKey")
_KeySet = _private("_C.DispatchKeySet")
_dispatch_keys = _private("_C._dispatch_keys")
_find_schema = _private("_C._dispatch_find_schema_or_throw")
_parse_key = _private("_C._parse_dispatch_key", lambda key: key)
_BELOW_AUTOGRAD_KEYS = _private("_C._after_autograd_keyset")
below_autograd = _private("_C._AutoDispatchBelowAutograd")
without_dispatch_modes = _private("_C._DisableTorchDispatch")
without_function_modes = _private("_C.DisableTorchFunction")
without_subclass_functions = _private("_C.DisableTorchFunctionSubclass")
without_autocast = _private("_C._DisableAutocast", partial(torch.autocast, "cpu", enabled=False))
has_autocast = _private("_C._is_any_autocast_enabled", lambda: True)

_keeps_graph = _private("_C._autograd._get_current_graph_task_keep_graph")
_top_saving_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
_pop_saving_hooks = _private("_C._autograd._pop_saved_tensors_default_hooks")
_push_saving_hooks = _private("_C._autograd._push_saved_tensors_default_hooks")
_is_forward_ad_enabled = _private("_C._is_fwd_grad_enabled")
running_node = _private("_C._current_autograd_node", lambda: None)  # None outside a backward pass
nodes_made = _private("_C._autograd._get_sequence_nr")  # by this thread, so far

convolution = _private("_convolution")
_suggested_format = _private("_prims_common.suggest_memory_format")

TO_COPY = _private("ops.aten._to_copy.default")
GROUPED_MM = _private("ops.aten._grouped_mm.default")
LOAD_OWN_STATE = "_load_from_state_dict"  # the method that runs before a module's children load
OUTPUT_PROJECTION = _private("nn.modules.linear.NonDynamicallyQuantizableLinear")
map_only = _private("utils._pytree.tree_map_only")
_leaves = _private("utils._pytree.tree_leaves")
_structure_from = _private("utils._pytree.treespec_loads")
_swap_implementations = _private("_C._swap_tensor_impl")
_forbid_address = _private("_C._set_throw_on_mutable_data_ptr", lambda _: None)
shares_storage = _private("_C._is_alias_of")
# `Module._apply` calls this with each parameter and its replacement, and assigns `.data` if true.
CAN_ASSIGN_DATA = _private("_has_compatible_shallow_copy_type")

READ_SCALAR = _private("ops.aten._local_scalar_dense.default")  # under `item`, `int` and `bool`
OPERATOR_TYPES = _private("_ops.OpOverload"), _private("_ops.OpOverloadPacket")
_has_kernel = _private("_C._dispatch_has_kernel_for_dispatch_key")

IS_COMPLETE = describe_missing() is None
if IS_COMPLETE:
    _PLAIN_KEYS = _KeySet(_KEY.CPU).add(_KEY.AutogradCPU).raw_repr()
    # (pack, unpack) or None. A hook may keep a saved tensor, or return one that others share.
    saving_hooks = partial(_top_saving_hooks, True)
else:
    _functorch_is_active, has_storage = lambda: True, lambda _: False
    saving_hooks = partial(lambda: None)


def needs_grad(*args: Any) -> bool:
    """Says whether autograd has to record a call with these arguments, which may be lists."""
    return torch.is_grad_enabled() and _any_requires_grad(*args)


def is_last_backward() -> bool:
    """Says whether autograd will free what the running node saved, once that is done."""
    return not (torch.is_grad_enabled() or _keeps_graph())


class CheckpointPass(NamedTuple):
    """The pass that a non-reentrant `torch.utils.checkpoint` is running over its region."""

    owner: Any  # the same object in both passes, which lives while it may be recomputed
    is_recomputed: bool
    saved: int  # how many tensors this pass has saved so far


def _region_of(pack: Any) -> CheckpointPass | None:
    """Returns the pass that a hook for saved tensors belongs to, if it is a checkpoint's."""
    if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
        with suppress(AttributeError, KeyError):  # if these have changed, it is like any other hook
            pack = inspect.unwrap(pack)
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
            if "frame" in cells:
                frame = cells["frame"].cell_contents
                return CheckpointPass(frame, False, len(frame.weak_holders))
            frame = cells["target_frame_ref"].cell_contents()
            return CheckpointPass(frame, True, frame.recomp_counter[cells["gid"].cell_contents])
    return None


def open_regions() -> list[CheckpointPass | None]:
    """Returns a pass for each pair of saved-tensor hooks, innermost first.

    None stands for hooks that are not those of torch's checkpoint.
    """
    stack = []
    try:
        while hooks := saving_hooks():  # only the top of the stack can be read
            _pop_saving_hooks()
            stack.append(hooks)
    finally:
        for hooks in reversed(stack):
            _push_saving_hooks(*hooks)
    return [_region_of(pack) for pack, _ in stack]


def open_functions() -> list[FunctionCtx | None]:
    """Returns the contexts of the `autograd.Function`s that are in `forward`, innermost first.

    None stands for one that cannot be seen, as when the function has a `setup_context`.
    """
    if _is_forward_ad_enabled():  # torch turns it off in there
        return []
    found: list[FunctionCtx | None] = []
    frame = sys._getframe()
    # Reading a frame's locals keeps them alive, so only the frames that `apply` called are read.
    # From torch 2.15 it has no frame itself, and they are known as a `forward` that is no method.
    while frame and (caller := frame.f_back):
        code = frame.f_code
        is_static = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
        if is_static or caller.f_code.co_qualname == "Function.apply":
            names, packed, _, values = inspect.getargvalues(frame)  # a decorator takes `*args`
            given = [values.get(name) for name in names] or values.get(packed or "") or [None]
            found.append(given[0] if isinstance(given[0], FunctionCtx) else None)
        frame = caller
    return found or [None]


def node_number(node: Any) -> int:
    """Returns what `nodes_made()` was when its thread made this node."""
    return node._sequence_nr()


def allows_rounding(operation: str = "matmul") -> bool:
    """Says whether the CPU's products, or this operation, are at "high" or "medium" precision."""
    return any(
        float32_precision("mkldnn", name) in ("tf32", "bf16") for name in {"matmul", operation}
    )


def is_channels_last(images: torch.Tensor) -> bool:
    """Says whether PyTorch's operators would give a result for these images in channels-last."""
    return _suggested_format(images) is torch.channels_last


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def use_count(storage: torch.UntypedStorage) -> int:
    return use_count_at(storage._cdata)


def _words_at(address: int, count: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_int64 * count).from_address(address), dtype=torch.int64)


def address_reader(storages: Sequence[torch.UntypedStorage]) -> Callable[[], torch.Tensor]:
    """Returns a function that gives the present address of each storage, while those live.

    It gathers them from the storages' C++ objects at once. With cold caches, a call of `data_ptr`
    for each of a model's weights would take a tenth as long as a small model's step.
    """
    probe = torch.UntypedStorage(1, device="cpu")
    field = _words_at(probe._cdata, 4).tolist().index(probe.data_ptr())
    first = min(storage._cdata for storage in storages)
    words = [(storage._cdata - first) // 8 + field for storage in storages]
    return partial(_words_at(first, max(words) + 1).take, torch.tensor(words, device="cpu"))


def is_transformed() -> bool:
    """Says whether torch.func or forward-mode AD is differentiating or batching this code."""
    return _functorch_is_active() or has_dual_level()


def is_only_dual() -> bool:
    """Says whether forward-mode AD is active while torch.func is not."""
    return not _functorch_is_active() and has_dual_level()


def can_run_functions() -> bool:
    """Says whether our `autograd.Function`s can run under the active torch.func transforms.

    They can if there are only `grad` and `vmap` over batches that are not empty, outside an export.
    """
    if not (IS_COMPLETE and _functorch_is_active()):
        return False
    if has_dual_level() or torch.compiler.is_exporting():
        return False
    kinds = torch._C._functorch.TransformType
    levels = torch._C._functorch.get_interpreter_stack()
    batches = [level for level in levels if level.key() == kinds.Vmap]
    sizes = [torch._C._functorch.CVmapInterpreterPtr(level).batchSize() for level in batches]
    return all(level.key() in (kinds.Grad, kinds.Vmap) for level in levels) and 0 not in sizes


def is_exporting_onnx() -> bool:
    is_traced = torch.compiler.is_compiling() or is_tracing() or _dispatch_modes() > 0
    return is_traced and torch.onnx.is_in_onnx_export()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def has_dispatch_mode() -> bool:
    return _dispatch_modes() > 0


class TransparentFunctionMode(TorchFunctionMode):
    """A mode of our own, which does not need to see every function."""


def has_function_mode() -> bool:
    """Says whether a function mode is on, other than a transparent one or the default device's.

    That one changes only the functions that make tensors.
    """
    if not _has_function_modes():
        return False
    return not all(
        isinstance(mode, TransparentFunctionMode) or type(mode).__module__ == "torch.utils._device"
        for mode in _function_modes()
    )


def is_observed() -> bool:
    """Says whether something follows the operators that run, and would miss a kernel's writes."""
    return (
        torch.compiler.is_compiling() or _dispatch_modes() > 0 or is_tracing() or is_transformed()
    )


def is_more_than_arithmetic(*args: Any) -> bool:
    """Says whether autograd, autocast or an observer would have a part in this call."""
    return needs_grad(*args) or torch.is_autocast_enabled("cpu") or is_observed()


def continue_below_autograd(overload: Any, keys: Any, direct: Callable[[], Any], args: Any) -> Any:
    """Goes on with a dispatch, straight to `direct` if only the CPU key is left."""
    with below_autograd():
        if keys.raw_repr() == _PLAIN_KEYS:
            return direct()
        return overload.redispatch(keys & _BELOW_AUTOGRAD_KEYS, *args)


def hidden_from_dynamo(function: Function) -> Function:
    """Does what `torch.compiler.disable` does, without the second that importing Dynamo takes."""
    if IS_COMPLETE:
        _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP_FRAME, _SKIP_FRAME))
    return function


DYNAMO_BUILDER = "torch._dynamo.variables.builder"


@contextmanager
def tracing_once(most_traces: int) -> Iterator[None]:
    """Has Dynamo take floats for constants, and no two sizes for the same, and allows more traces.

    It would otherwise start over for the floats, and again when the sizes come to differ.
    """
    dynamo = import_module("torch._dynamo.config")
    shapes = import_module("torch.fx.experimental._config")
    limit = max(most_traces, dynamo.recompile_limit)
    with (
        dynamo.patch(specialize_float=True, recompile_limit=limit),
        shapes.patch(use_duck_shape=False),
    ):
        yield


def exempt_from_rnn_ban(is_exempt: Callable[[Any], bool], builder: Any) -> None:
    """Lets Dynamo trace the recurrent modules for which `is_exempt` is true.

    `builder` is the module `DYNAMO_BUILDER`. If it has changed, our GRUs break the graph.
    """
    try:
        wrap = builder.VariableBuilder.wrap_module
        _ = builder.config.allow_rnn
    except AttributeError:
        return

    def wrap_module(self: Any, value: torch.nn.Module) -> Any:
        is_allowed = builder.config.allow_rnn or is_exempt(value)
        with builder.config.patch(allow_rnn=is_allowed):
            return wrap(self, value)

    builder.VariableBuilder.wrap_module = wrap_module


def unregister(library: torch.library.Library, *names: str) -> None:
    """Removes a library's kernels. `names` are the aten operators that they had replaced.

    The Python dispatcher, which tracing uses, remembers under which keys it has found a kernel. It
    would go on to call the fallbacks for those, and autograd's gives wrong gradients.
    """
    library._destroy()
    for name in names:
        find_overload(torch.ops.aten, name)._dispatch_cache.clear()


def unshared_view(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Returns a view that autograd takes for a new tensor. Nobody else may hold `tensor`."""
    if is_exporting_onnx():
        return tensor.reshape(shape)
    return _unsafe_view(tensor, shape)


def strides_like(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the strides that `empty_like` gives, from its C++ body. The meta one loads SymPy."""
    like = torch.ops.aten.empty_like.default._op_dk
    return like(_KEY.CompositeExplicitAutograd, tensor, device="meta").stride()


def takes_plain_attention(*args: Any, **kwargs: Any) -> bool:
    """Says whether `scaled_dot_product_attention` would use no fused kernel for this call."""
    with without_dispatch_modes():  # stock asks without a tracer seeing it
        return _attention_choice(*args, **kwargs) == torch._C._SDPBackend.MATH.value


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Says whether a tensor never had memory, because the dispatcher stands in for its values."""
    return tensor._is_zerotensor() or _is_functional(tensor)


def storage_was_freed(tensor: torch.Tensor) -> bool:
    """Says whether a tensor that `has_storage` lacks its memory, as a placeholder also does."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def refresh_flat_weights(module: torch.nn.RNNBase) -> list[Any]:
    """Returns a recurrent module's weights in `aten::gru`'s order, as any hook has left them."""
    if torch.compiler.is_compiling() or not IS_COMPLETE:  # Dynamo cannot follow the update
        return [getattr(module, name) for name in module._flat_weights_names]
    current = map(module._parameters.get, module._flat_weights_names)
    if not all(map(operator.is_, current, module._flat_weights)):
        module._update_flat_weights()  # which takes a microsecond for each weight
    return module._flat_weights


def linear_weights(module: torch.nn.Linear) -> tuple[Any, Any]:
    """Returns a linear layer's weight and bias.

    Each is read once, since a parametrization computes it. An attribute takes a microsecond to
    read.
    """
    found = module._parameters
    if "weight" in found and "bias" in found:
        return found["weight"], found["bias"]
    return module.weight, module.bias


def cell_weights(module: torch.nn.RNNCellBase) -> list[Any]:
    """Returns a recurrent cell's two matrices, and the biases that it has."""
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    parameters = module._parameters
    found = [parameters[name] if name in parameters else getattr(module, name) for name in names]
    return [tensor for tensor in found if tensor is not None]


def encoder_blocks(layer: Any) -> tuple[Callable[..., torch.Tensor], ...]:
    """Returns the attention block and the feed-forward block of a transformer's encoder layer."""
    return layer._sa_block, layer._ff_block


def state_dict_hooks(module: torch.nn.Module) -> Any:
    return module._state_dict_hooks.values()


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Returns a module's own parameters, buffers and children, with those that are None."""
    return module._parameters, module._buffers, module._modules


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_forward_hooks() -> bool:
    shared = torch.nn.modules.module
    return bool(shared._global_forward_pre_hooks or shared._global_forward_hooks)


def is_compiled(module: torch.nn.Module) -> bool:
    """Says whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose handler is not wrapped for Dynamo, which would slow each call."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@cache
def is_composite(overload: Any) -> bool:
    """Says whether an operator is, on the CPU, only calls of others."""
    name = overload.name()
    return _has_kernel(name, "CompositeImplicitAutograd") and not _has_kernel(name, "CPU")


def functional_twin(overload: Any) -> Any:
    """Returns the operator that gives what this one writes to its first argument, or None."""
    packet, _, name = overload.__name__.partition(".")
    twin = getattr(getattr(torch.ops.aten, packet.removesuffix("_"), None), name, None)
    if overload.namespace != "aten" or twin in (None, overload):
        return None
    return twin if parameter_defaults(twin).keys() == parameter_defaults(overload).keys() else None


def wrapper(
    kind: Any, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """Returns an instance of a subclass of `Tensor` that has no memory of its own.

    Nothing may read its null address. So its storage is empty and refuses to give the address, and
    it has the key `STRAY_KEY`.
    """
    made = torch.Tensor._make_wrapper_subclass(
        kind,
        shape,
        strides,
        offset,
        dtype=dtype,
        device=device,
        storage_size=0,
        _extra_dispatch_keys=_stray_keys(),
    )
    _forbid_address(made)
    return made


# An otherwise unused key that ranks below Python's, so a wrapper's own calls never reach it.
# `plain.data = wrapper` cannot be intercepted, and gives `plain` the null address and this key.
STRAY_KEY = "CustomRNGKeyId"


@cache
def _stray_keys() -> Any:
    return _KeySet(_parse_key(STRAY_KEY))


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """Swaps two tensors, even one that a graph or a GRU refers to, which `swap_tensors` refuses.

    The first keeps its attributes, and gains those of the second.
    """
    _swap_implementations(first, second)
    first.__class__, second.__class__ = type(second), type(first)
    vars(first).update(vars(second))


def written_by(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an operator writes to.

    Some schemas, such as those of the collectives, say so only by the underscore in their name.
    """
    given = dict(zip(parameter_defaults(overload), args, strict=False)) | kwargs
    written = [
        arg for arg in overload._schema.arguments if arg.alias_info and arg.alias_info.is_write
    ]
    if not written and overload._schema.name.endswith("_") and overload.namespace != "aten":
        return _leaves(args[:1])
    return _leaves([given.get(arg.name) for arg in written])


def may_return_view(packet: Any) -> bool:
    """Says whether any overload of an operator may return a view of an argument."""
    is_view = any(getattr(packet, name).is_view for name in packet.overloads())
    return is_view or packet.__name__ == "_unsafe_view"  # whose schema hides it from autograd


def schema(overload: Any) -> str:
    return str(overload._schema)


def registered_structure(text: str) -> Any:
    """Returns the `TreeSpec` that was saved as this text, or None if a class in it is unknown."""
    with suppress(NotImplementedError):
        return _structure_from(text)
    return None


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def version_of(value: Any) -> int | None:
    """Returns the count of writes to a tensor, or None for anything that has none."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None


def parameter_defaults(overload: Any) -> dict[str, Any]:
    """Returns the default of each parameter of an operator, in order, or None where it has none."""
    return {arg.name: arg.default_value for arg in overload._schema.arguments}


def find_overload(namespace: Any, name: str) -> Any:
    """Returns the overload that has a schema's name, such as "mm" or "gru.input"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(namespace, packet), overload or "default")


def known_keys(*keys: str) -> list[str]:
    """Returns those of the dispatch keys that this torch has. Nothing is dispatched to others."""
    return [key for key in keys if _parse_key(key) is not None]


def key_set(*names: str) -> Any:
    return reduce(_KeySet.__or__, [_KeySet(getattr(_KEY, name)) for name in names])


def keys_of(tensor: torch.Tensor) -> int:
    return _dispatch_keys(tensor).raw_repr()


def tensor_address(tensor: torch.Tensor) -> int:
    return tensor._cdata


def operator_handle(name: str) -> Any:
    """Returns the dispatcher's handle for a qualified name, such as "aten::gru.input"."""
    packet, _, overload = name.partition(".")
    return _find_schema(packet, overload)


@cache
def count_arguments(name: str) -> int:
    return len(operator_handle(name).schema().arguments)


def boxed(kernel: Any, key: str) -> Callable[..., Any]:
    """Wraps a kernel from `get_kernel` so that it does not redispatch. It keeps the GIL."""
    call = kernel.call_boxed
    own = key_set(key)
    return lambda keys, *args, **kwargs: call(own, *args, **kwargs)


def boxed_decomposition(name: str) -> Callable[..., Any]:
    run = decomposition(name)
    return lambda keys, *args, **kwargs: run(*args, **kwargs)


def decomposition(name: str) -> Callable[..., Any]:
    """Returns the C++ body of a composite aten operator, which releases the GIL."""
    return partial(find_overload(torch.ops.aten, name)._op_dk, _KEY.CompositeImplicitAutograd)


def past_backend_select(name: str) -> Callable[..., Any]:
    """Returns a function of (keys, arguments) that resumes a dispatch after BackendSelect."""
    redispatch = find_overload(torch.ops.aten, name).redispatch
    key = _KEY.BackendSelect
    return lambda keys, *args, **kwargs: redispatch(keys.remove(key), *args, **kwargs)
