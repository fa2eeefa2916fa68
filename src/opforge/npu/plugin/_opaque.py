"""Makes a formula on CPU tensors an operator of the device, which is one node in a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch import checks as check
from ...dispatch import routing
from ...runtime import internals
from ...runtime.recording import tensors_in
from ..bindings import _internals
from ..kernels._crossing import kernel_for

Function = Callable[..., Any]


class _WithoutDerivative(torch.autograd.Function):
    """Lets a forward pass run, but no backward pass lose a gradient unnoticed."""

    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Sequence[Tensor]], *_: Tensor) -> Any:
        ctx.op = name
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.op} has no derivative; wrap it in an autograd.Function that gives one"
        )


def _unshared(result: Any, given: Sequence[Tensor]) -> Any:
    """Makes each result the whole of a contiguous storage that no argument has."""
    if not isinstance(result, Tensor):
        return result and type(result)(_unshared(item, given) for item in result)
    if check.has_values(result) and result.is_contiguous():
        storage = result.untyped_storage()
        is_shared = any(tensor.untyped_storage() is storage for tensor in given)
        if storage.nbytes() == result.nbytes and not is_shared:
            return result
    return result.clone(memory_format=torch.contiguous_format)


def implement(
    library: torch.library.Library,
    op: Any,
    formula: Function,
    checked: Callable[[Any, Function], Function],
) -> None:
    """Registers the operator's kernels. `checked` wraps one in the device's checks of arguments."""
    schema = _internals.schema(op)
    names = [argument.name for argument in schema.arguments]
    written = [argument.name for argument in schema.arguments if argument.is_write]
    is_single = [str(returned.type) for returned in schema.returns] == ["Tensor"]

    def on_host(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        for name in written:
            check.writable(name, given[name])
        with torch.no_grad(), internals.without_autocast():
            return _unshared(formula(*args, **kwargs), tensors_in([*given.values()]))

    def fake(*args: Any, **kwargs: Any) -> Any:
        with routing.reference_only(""):
            return on_host(*args, **kwargs) if schema.returns else None

    def with_grad(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        tensors = tensors_in([*given.values()])

        def run() -> Any:
            with internals.below_autograd():
                return op(*args, **kwargs)

        if internals.has_dual_level() and any(
            torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
        ):
            raise NotImplementedError(f"{schema.name} has no derivative")
        if written or not internals.needs_grad(*tensors):
            for name in written:
                if internals.needs_grad(given[name]):
                    raise check.ArgumentError(
                        f"{name} is changed in place, and must not require grad"
                    )
            result = run()
            torch.autograd.graph.increment_version([given[name] for name in written])
            return result
        results = _WithoutDerivative.apply(
            schema.name, lambda: [run()] if is_single else run(), *tensors
        )
        return results[0] if is_single else list(results)

    kernel = checked(op, kernel_for(op, on_host))
    _internals.implement(library, op.name(), kernel, "PrivateUse1", "CPU")
    _internals.implement(library, op.name(), with_grad, "Autograd")
    torch.library.register_fake(op, checked(op, fake), lib=library)
