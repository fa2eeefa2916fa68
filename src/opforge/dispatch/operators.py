"""Declares an operator under `torch.ops.opforge`.

Its function always gets every argument of the schema by position, with the defaults filled in.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import native
from ..runtime import internals
from ..runtime.errors import KernelError
from . import routing
from .derivatives import Grads, ViaReference, from_formula
from .planning import Planned

_library = torch.library.Library("opforge", "DEF")
OPERATORS: dict[str, "Operator"] = {}

Function = Callable[..., Any]


class Signature:
    def __init__(self, overload: Any) -> None:
        self._defaults = internals.parameter_defaults(overload)
        self.names, self._values = list(self._defaults), tuple(self._defaults.values())

    def complete(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """The dispatcher leaves out the defaults at the end, and passes some by keyword."""
        if not kwargs:
            return args + self._values[len(args) :]
        return *args, *[kwargs.get(name, self._defaults[name]) for name in self.names[len(args) :]]


class Operator:
    """Calling it goes through torch's dispatcher. `run` is the function itself.

    By default the fake kernel is `run` on the reference, and the derivative is autograd's of the
    reference. Set `fake` where that would be slow. To differentiate on kernels, declare a
    `derivative`, or set `with_grad` where no formula will do.
    """

    def __init__(self, schema: str, run: Function, is_public: bool, tags: Sequence[Any]) -> None:
        _library.define(schema, tags=tags)
        self.name, self.run, self.is_public = schema.partition("(")[0], run, is_public
        self.overload = internals.find_overload(torch.ops.opforge, self.name)
        self.signature = Signature(self.overload)
        self.autocasts = False
        self.fake: Function = self._run_on_reference
        self.with_grad: Function = partial(ViaReference.apply, self)
        OPERATORS[self.name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_exporting_onnx():  # which has no node for us, but has for the reference's
            return self._run_on_reference(*self.signature.complete(args, kwargs))
        return self.overload(*args, **kwargs)

    def as_stock(self, *args: Any) -> Any:
        """For a caller that stands in for PyTorch. By itself, it has no rule for autocast."""
        if self.autocasts and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            args = tuple([each.to(dtype) if routing.is_autocast(each) else each for each in args])
        return self(*args)

    @property
    def body(self) -> Function:
        """For another body to call, with its own back end."""
        assert isinstance(self.run, Planned)
        return self.run.body

    def derivative(
        self, *results: str, saves_for: Mapping[str, Sequence[str]] | None = None
    ) -> Callable[[Callable[..., Grads]], Callable[..., Grads]]:
        """Declares the formula for the gradients, given names for the results: `from_formula`."""

        def declare(formula: Callable[..., Grads]) -> Callable[..., Grads]:
            names = self.signature.names, results or ["output"]
            self.with_grad = from_formula(self, self.name, *names, formula, saves_for or {})
            return formula

        return declare

    def _run_on_reference(self, *args: Any) -> Any:
        with routing.reference_only(""):
            return self.run(*args)

    def _run_or_recover(self, args: tuple[Any, ...], publish: native.Publish | None = None) -> Any:
        try:
            return self.run.call(args, publish) if publish else self.run(*args)  # type: ignore[attr-defined]
        except KernelError as error:
            with routing.recover(error):
                return self.run(*args)

    @internals.hidden_from_dynamo
    def _compute(self, site: native.Site | None, keys: Any, *args: Any) -> Any:
        publish = site.publisher(keys, args, {}) if site else None
        return self._run_or_recover(self.signature.complete(args, {}), publish)

    @internals.hidden_from_dynamo
    def _differentiate(self, site: native.Site | None, keys: Any, *given: Any) -> Any:
        args = self.signature.complete(given, {})
        if internals.is_transformed():
            is_dual = internals.is_only_dual() and internals.needs_grad(*args)
            if is_dual and internals.saving_hooks():
                return self._with_tangents(args)
            return self.run(*args)  # routed to the reference, which the transform can follow
        if internals.needs_grad(*args):
            return self.with_grad(*args)
        publish = site.publisher(keys, args, {}) if site else None
        direct = partial(self._run_or_recover, args, publish)
        return internals.continue_below_autograd(self.overload, keys, direct, args)

    def _with_tangents(self, args: Sequence[Any]) -> Any:
        """Shows saved-tensor hooks what a call without forward-mode AD would, and nothing else.

        A checkpoint may run only one of its two passes under it, and pairs their tensors by order.
        """
        self.with_grad(*map(_primal, args))
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept):
            return self.run(*args)


def _primal(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_primal, value))
    return forward_ad.unpack_dual(value).primal if isinstance(value, Tensor) else value


def primitive(schema: str, *, is_public: bool = False) -> Callable[[Function], Operator]:
    """An operator whose function calls planned ones, and may do more. It is one node in a graph."""

    def declare(run: Function) -> Operator:
        op = Operator(schema, run, is_public, ())
        keys = internals.known_keys("CompositeExplicitAutograd", "FuncTorchBatched", "Batched")
        for key, kernel in *((key, op._compute) for key in keys), ("Autograd", op._differentiate):
            _library.impl(op.name, partial(kernel, None), key, with_keyset=True)
        if isinstance(run, Planned) and native.IS_SUPPORTED:
            for key, kernel in ("CPU", op._compute), ("AutogradCPU", op._differentiate):
                site = native.Site(f"opforge::{op.name}", key)
                _library.impl(op.name, partial(kernel, site), key, with_keyset=True)
                site.registered()
        torch.library.register_fake(
            op.overload, lambda *args: op.fake(*op.signature.complete(args, {})), lib=_library
        )
        return op

    return declare


def op(
    schema: str,
    *,
    is_public: bool = False,
    name: Any = None,
    autocasts: bool = False,
    **options: Any,
) -> Callable[[Function], Operator]:
    """An operator whose function is the body of a `Planned`, which takes the `options`.

    `name` is what `explain()` calls it, by default its own. With `autocasts`, its stock namesake is
    one that autocast runs in 16 bits.
    """

    def declare(body: Function) -> Operator:
        planned = Planned(name or schema.partition("(")[0], body, **options)
        declared = primitive(schema, is_public=is_public)(planned)
        declared.autocasts = autocasts
        return declared

    return declare


def composite(
    schema: str, *tags: torch.Tag, is_public: bool = False
) -> Callable[[Function], Operator]:
    """An operator made of others, from which it gets its derivative and its fake kernel."""

    def declare(run: Function) -> Operator:
        op = Operator(schema, run, is_public, tags)

        @internals.hidden_from_dynamo
        def kernel(*args: Any, **kwargs: Any) -> Any:
            return run(*op.signature.complete(args, kwargs))

        # At the front of torch.func, `run` sees its transforms as a caller in Python would.
        for key in internals.known_keys("CompositeImplicitAutograd", internals.FUNCTORCH_KEY):
            _library.impl(op.name, kernel, key)
        return op

    return declare
