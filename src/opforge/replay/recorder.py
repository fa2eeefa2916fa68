"""Records the operators that a function calls on real tensors, as a functional list.

The function must run on throwaway data. Nothing is written to the caller's tensors and attention is
not computed, so only the layouts of its results mean anything.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compile import substitutions, tracing
from ..compile.caches import attention_call
from ..compile.decompositions import DECOMPOSITIONS
from ..dispatch import routing
from ..dispatch.planning import Declined
from ..nn._quantised import ReadOnly
from ..program.records import FAILED, leaves, mapped
from ..program.strided import is_ordinary
from ..runtime import internals
from .recordings import CONSTANT, INPUT, Call, Geometry, Recording, Result
from .watching import unwatched

aten = torch.ops.aten

_READS_VALUES = "its Python code reads a tensor's values"
_REINTERPRETS = "it writes to a tensor that it also views in another dtype"
# These reach a tensor's memory past the dispatcher.
_RAW_READS = (
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__deepcopy__),
    Tensor.data.__set__,  # type: ignore[attr-defined]
)


@dataclass(eq=False)
class _Memory:
    """The memory that a tensor and its views share."""

    contents: Result  # a tensor that has its present values, laid out as they are in it
    first: Geometry  # of its first owner
    start: Any  # that owner's storage offset
    input: Result | None = None


@dataclass(eq=False)
class _Tracked:
    tensor: Tensor  # which is kept so that no other gets its id
    memory: _Memory
    result: Result
    contents: Result  # of its memory, when `result` was right


def _geometry(tensor: Tensor, start: Any) -> Geometry:
    return Geometry(
        (*tensor.shape,), tensor.stride(), tensor.storage_offset() - start, tensor.dtype
    )


class Recorder:
    """One recording, of a function that uses only the `inputs` and what it computes from them."""

    def __init__(self, inputs: Mapping[Hashable, Tensor]) -> None:
        self._keys = {id(tensor): key for key, tensor in inputs.items()}
        self._tracked: dict[int, _Tracked] = {}
        self._calls: list[Call] = []
        self._conditions: list[tuple[Result, bool]] = []
        self._refusal: str | None = None  # which the function may have caught
        self._operators = _OperatorMode(self)
        self._zeros: dict[Any, Tensor] = {}

    def record(self, function: Callable[[], Sequence[Tensor]]) -> Recording:
        """Runs the function. It raises `Declined` if a replay could differ from another run."""
        with torch.inference_mode(False), torch.no_grad(), _FunctionMode(self), self._operators:
            returned = function()
        if self._refusal:
            raise Declined(self._refusal)
        outputs = list(map(self._result_of, returned))
        for memory in dict.fromkeys(tracked.memory for tracked in self._tracked.values()):
            if memory.input and memory.input != memory.contents:
                self._add(aten.copy_.default, (memory.input, memory.contents), {}, memory.first)
        return Recording(self._calls, outputs, self._conditions)

    def decline(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or reason
        raise Declined(reason)

    def note(self, target: Any, args: Sequence[Any], shape: Sequence[int], dtype: Any) -> Tensor:
        """Records a call without running it, and returns zeros in place of its result."""
        with unwatched(), internals.without_function_modes(), internals.without_dispatch_modes():
            if (layout := (*shape, dtype)) not in self._zeros:
                self._zeros[layout] = torch.zeros(shape, dtype=dtype, device="cpu")
            return self._note(target, args, {}, self._zeros[layout].detach())

    def _add(self, target: Any, args: Sequence[Any], kwargs: Any, result: Any) -> Result:
        self._calls.append(Call(target, tuple(args), kwargs, result))
        return Result(len(self._calls) - 1)

    def _track(self, tensor: Tensor, result: Result, memory: _Memory | None = None) -> _Tracked:
        if not is_ordinary(tensor):
            self.decline("it has a tensor that is not an ordinary one on the CPU")
        start = tensor.storage_offset()
        memory = memory or _Memory(result, _geometry(tensor, start), start)
        tracked = self._tracked[id(tensor)] = _Tracked(tensor, memory, result, memory.contents)
        return tracked

    def _find(self, tensor: Tensor) -> _Tracked:
        if tracked := self._tracked.get(id(tensor)):
            return tracked
        if id(tensor) not in self._keys:
            self.decline("it uses a tensor that belongs neither to the model nor to its inputs")
        geometry = _geometry(tensor, tensor.storage_offset())
        tracked = self._track(tensor, self._add(INPUT, [self._keys[id(tensor)]], {}, geometry))
        tracked.memory.input = tracked.result
        return tracked

    def _result_of(self, value: Any) -> Any:
        """Returns what stands for a tensor's present values, and anything else as it is."""
        if not isinstance(value, Tensor):
            return value
        tracked = self._find(value)
        memory = tracked.memory
        if tracked.contents != memory.contents:  # another view of its memory was written to
            if value.dtype is not memory.first.dtype:
                self.decline(_REINTERPRETS)
            geometry = _geometry(value, memory.start)
            args = memory.contents, *geometry[:3]
            tracked.result = self._add(aten.as_strided.default, args, {}, geometry)
            tracked.contents = memory.contents
        return tracked.result

    def _note(
        self, target: Any, args: Any, kwargs: Any, returned: Any, memory: _Memory | None = None
    ) -> Any:
        """Records a call whose results are new tensors, or else views of `memory`."""
        args, kwargs = mapped(self._result_of, (tuple(args), kwargs), type(FAILED))
        parts = [returned] if isinstance(returned, Tensor) else returned
        if not isinstance(parts, list | tuple) or not all(isinstance(x, Tensor) for x in parts):
            self.decline(f"it calls {target}, which does not return only tensors")
        geometries = [_geometry(x, memory.start if memory else x.storage_offset()) for x in parts]
        if isinstance(returned, Tensor):
            self._track(returned, self._add(target, args, kwargs, geometries[0]), memory)
            return returned
        whole = self._add(target, args, kwargs, geometries)
        for index, (part, geometry) in enumerate(zip(parts, geometries, strict=True)):
            self._track(part, self._add(operator.getitem, (whole, index), {}, geometry), memory)
        return returned

    def _read(self, tensor: Tensor) -> bool:
        if tensor.dtype is not torch.bool:
            self.decline(_READS_VALUES)
        self._conditions.append((self._result_of(tensor), truth := bool(tensor)))
        return truth

    def _constant(self, tensor: Tensor) -> Tensor:
        geometry = _geometry(tensor, tensor.storage_offset())
        self._track(tensor, self._add(CONSTANT, [tensor.tolist()], {}, geometry))
        return tensor

    def _write(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Records an operator that works in place as its functional twin, and a new `contents`."""
        twin = internals.functional_twin(func)
        if twin is None:
            self.decline(f"it calls {func}, which writes in place")
        target = args[0]
        is_unread = id(target) not in self._tracked
        tracked = self._find(target)
        memory = tracked.memory
        # Running a step once more must leave the same values, as it does if they are overwritten.
        if memory.input and not (is_unread and func is aten.copy_.default):
            self.decline("it updates one of its own tensors from step to step")
        if target.dtype is not memory.first.dtype:
            self.decline(_REINTERPRETS)
        new = self.call(twin, args, kwargs)
        if torch.Tag.inplace_view in func.tags:
            self._tracked[id(target)].result = self._result_of(new)
            return func(*args, **kwargs)
        if (new.dtype, new.stride()) != (target.dtype, target.stride()):
            new = self.call(aten.copy.default, (target, new), {})
        geometry = _geometry(target, memory.start)
        is_whole = target.is_contiguous() and target.nbytes == target.untyped_storage().nbytes()
        if geometry == memory.first or is_whole:
            memory.contents = tracked.result = tracked.contents = self._result_of(new)
        else:
            before = memory.contents
            args = before, self._result_of(new), *geometry[:3]
            whole = self._calls[before.number].result
            memory.contents = self._add(aten.as_strided_scatter.default, args, {}, whole)
        return target if memory.input else target.copy_(new)

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs and records one operator."""
        if func is internals.READ_SCALAR:
            return self._read(args[0])
        if func is aten.lift_fresh.default:
            return self._constant(args[0])
        if func in DECOMPOSITIONS or internals.is_composite(func):
            decompose: Any = DECOMPOSITIONS.get(func, func.decompose)
            with self._operators:
                return decompose(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.decline(f"it draws random numbers, in {func}")
        if torch.Tag.dynamic_output_shape in func.tags and _shape_depends_on_data(func, args):
            self.decline(f"the shape of the result of {func} depends on data")
        if tracing.is_mutating(func):
            return self._write(func, args, kwargs)
        memory = self._find(args[0]).memory if tracing.may_alias(func) else None
        if func is aten.as_strided.default and memory and memory.input:
            self.decline("it addresses the storage of one of its own tensors")
        return self._note(func, args, kwargs, func(*args, **kwargs), memory)

    def attend(self, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for `F.scaled_dot_product_attention`."""
        if not (call := attention_call(query, *args, **kwargs)):
            return F.scaled_dot_product_attention(query, *args, **kwargs)
        return self.note(*call, query.dtype)


def _shape_depends_on_data(func: Any, args: Sequence[Any]) -> bool:
    """Returns False for indexing with integers, although the operator has that tag."""
    masks = torch.bool, torch.uint8
    has_mask = any(getattr(index, "dtype", None) in masks for index in leaves(args[1:]))
    return has_mask or func is not aten.index.Tensor


class _OperatorMode(internals.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ReadOnly) for kind in types):
            return NotImplemented  # the weight then calls operators on its bytes
        if not all(kind in routing.PLAIN_TYPES for kind in types):
            self._recorder.decline("it has a tensor of a subclass")
        with unwatched(), internals.without_function_modes():
            return self._recorder.call(func, args, kwargs or {})


class _FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RAW_READS:
            self._recorder.decline(_READS_VALUES)
        if func is F.scaled_dot_product_attention:
            func = self._recorder.attend
        elif func in (F.grouped_mm, tracing.GROUPED_MM):
            func = substitutions.grouped_mm
        return func(*args, **(kwargs or {}))
