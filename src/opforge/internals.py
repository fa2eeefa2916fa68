"""Every private torch call above the kernels, in one place to check against a new torch."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad, profiler

Function = TypeVar("Function", bound=Callable[..., Any])

_functorch_is_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
has_storage = torch._C._has_storage

_guards: Any = torch._C._dynamo.guards
empty_strided = _guards._empty_strided_cpu  # (shape, strides, dtype), without the dispatcher

_KEY = torch._C.DispatchKey
_PLAIN_KEYS = torch._C.DispatchKeySet(_KEY.CPU).add(_KEY.AutogradCPU).raw_repr()


def needs_grad(*args: Any) -> bool:
    """Whether autograd has to record a call with these arguments, lists of tensors included."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def has_saving_hooks() -> bool:
    """A hook may keep a saved tensor, or hand back one that it shares with others."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_last_backward() -> bool:
    """Whether autograd frees what the running node saved, once it is done."""
    return not (torch.is_grad_enabled() or torch._C._autograd._get_current_graph_task_keep_graph())


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tests, in one C call, whether other tensors are like these and would dispatch alike.

    That covers type, dtype, device, shape, strides, requires_grad and dispatch keys, including
    those of the thread: autocast, inference mode, dispatch modes, tracing and torch.func.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is differentiating or batching this code."""
    return _functorch_is_active() or has_dual_level()


def can_run_functions() -> bool:
    """Whether torch.func is active with only `grad` and `vmap` over something, and not exported."""
    if not _functorch_is_active() or has_dual_level() or torch.compiler.is_exporting():
        return False
    kinds = torch._C._functorch.TransformType
    levels = torch._C._functorch.get_interpreter_stack()
    batches = [level for level in levels if level.key() == kinds.Vmap]
    sizes = [torch._C._functorch.CVmapInterpreterPtr(level).batchSize() for level in batches]
    return all(level.key() in (kinds.Grad, kinds.Vmap) for level in levels) and 0 not in sizes


def is_exporting_onnx() -> bool:
    is_traced = torch.compiler.is_compiling() or _is_tracing() or _dispatch_modes() > 0
    return is_traced and torch.onnx.is_in_onnx_export()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def profiler_range(name: str) -> AbstractContextManager[Any]:
    return torch._C._profiler._RecordFunctionFast(name)


def has_dispatch_mode() -> bool:
    return _dispatch_modes() > 0


def has_function_mode() -> bool:
    """Other than the default device's, which changes only the functions that make tensors."""
    if not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def is_observed() -> bool:
    """Whether something follows the operators that run, and would miss a kernel's raw writes."""
    return (
        torch.compiler.is_compiling() or _dispatch_modes() > 0 or _is_tracing() or is_transformed()
    )


def continue_below_autograd(overload: Any, keys: Any, direct: Callable[..., Any], args: Any) -> Any:
    """Goes on with a dispatch, straight to `direct` if only the CPU key is left."""
    with torch._C._AutoDispatchBelowAutograd():
        if keys.raw_repr() == _PLAIN_KEYS:
            return direct(*args)
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *args)


def hidden_from_dynamo(function: Function) -> Function:
    """Like `torch.compiler.disable`, without the second that importing Dynamo takes."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


DYNAMO_BUILDER = "torch._dynamo.variables.builder"


def exempt_from_rnn_ban(is_exempt: Callable[[Any], bool], builder: Any) -> None:
    """`builder` is the module `DYNAMO_BUILDER`."""
    wrap = builder.VariableBuilder.wrap_module

    def wrap_module(self: Any, value: torch.nn.Module) -> Any:
        is_allowed = builder.config.allow_rnn or is_exempt(value)
        with builder.config.patch(allow_rnn=is_allowed):
            return wrap(self, value)

    builder.VariableBuilder.wrap_module = wrap_module


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def unshared_view(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A view that autograd takes for a tensor of its own. Nobody else may hold `tensor`."""
    if is_exporting_onnx():
        return tensor.reshape(shape)
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def takes_plain_attention(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` would run these arguments without a fused kernel."""
    with torch._C._DisableTorchDispatch():  # stock asks without a tracer seeing it
        return torch._fused_sdp_choice(*args, **kwargs) == torch._C._SDPBackend.MATH.value


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether it never had memory, since the dispatcher stands in for that."""
    return tensor._is_zerotensor() or torch._is_functional_tensor(tensor)


def storage_was_freed(tensor: torch.Tensor) -> bool:
    """For a tensor that `has_storage`. Also true of one that `is_placeholder`."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def refresh_flat_weights(module: torch.nn.RNNBase) -> list[Any]:
    """A recurrent module's weights in `aten::gru`'s order, after any hook has replaced them."""
    if torch.compiler.is_compiling():  # which can follow neither weak references nor the update
        return [getattr(module, name) for name in module._flat_weights_names]
    current = map(module._parameters.get, module._flat_weights_names)
    if not all(map(operator.is_, current, module._flat_weights)):
        module._update_flat_weights()  # which takes a microsecond for each weight
    return module._flat_weights


def cell_weights(module: torch.nn.RNNCellBase) -> list[Any]:
    """A cell's two matrices, and the biases that it has."""
    names, parameters = ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), module._parameters
    found = [parameters[name] if name in parameters else getattr(module, name) for name in names]
    return [each for each in found if each is not None]


def schema(overload: Any) -> str:
    return str(overload._schema)


def parameter_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def find_overload(namespace: Any, name: str) -> Any:
    """Takes a schema's name, such as "mm" or "gru.input"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(namespace, packet), overload or "default")


def boxed_kernel(name: str, key: str) -> Callable[..., Any]:
    """The kernel that a key has now. It must not redispatch, and it keeps the GIL while it runs."""
    keys = torch._C.DispatchKeySet(getattr(_KEY, key))
    return partial(torch.library.get_kernel(name, key).call_boxed, keys)


def decomposition(name: str) -> Callable[..., Any]:
    """The C++ body of a composite aten operator. It releases the GIL."""
    return partial(find_overload(torch.ops.aten, name)._op_dk, _KEY.CompositeImplicitAutograd)


def past_backend_select(name: str) -> Callable[..., Any]:
    """Continues the dispatch of an aten operator, given its keys, from the BackendSelect key."""
    redispatch = find_overload(torch.ops.aten, name).redispatch
    return lambda keys, *args: redispatch(keys.remove(_KEY.BackendSelect), *args)
