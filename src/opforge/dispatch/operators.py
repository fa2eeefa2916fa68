"""The record of an operator, and the registry of them all. `declaring.py` makes the records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from ..runtime import internals
from . import routing
from .derivatives import Grads, ViaReference, from_formula
from .planning import Planned

Function = Callable[..., Any]
Predicate = Callable[..., bool]
Decorated = TypeVar("Decorated", bound=Function)


class SchemaArguments:
    """The names and the default values of a schema's arguments."""

    def __init__(self, overload: Any) -> None:
        self._defaults = internals.parameter_defaults(overload)
        self._values = tuple(self._defaults.values())
        self.names = list(self._defaults)

    def complete(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns all arguments by position. The dispatcher leaves out defaults at the end."""
        if not kwargs:
            return args + self._values[len(args) :]
        return *args, *[kwargs.get(name, self._defaults[name]) for name in self.names[len(args) :]]


@dataclass(eq=False, repr=False)
class Operator:
    """All that is known about an operator.

    Calling one of `opforge::` goes through PyTorch's dispatcher. Calling any other runs it at once.
    """

    text: str  # such as "aten::gru.input", or "opforge::npu_gelu(Tensor self) -> Tensor"
    function: Function
    _: KW_ONLY
    # What `explain()` calls it, or a function from its arguments to that. The default is its name.
    label: str | Callable[..., str] = ""
    # A composite runs above autograd, which differentiates the operators that it calls.
    is_composite: bool = False
    cpu_only: bool = False  # Triton has no kernel for it

    # For a body:
    allows_dual: bool = False  # its caller sees to forward-mode AD
    integers: tuple[torch.dtype, ...] = ()  # the dtypes that its kernels take besides the usual
    unread: int | None = None  # the position of a tensor whose values it never reads
    otherwise: Function | None = None  # computes the calls that it declines, on PyTorch

    # For `opforge::`
    is_public: bool = False  # it is in `opforge.ops` although its name begins with an underscore
    tags: Sequence[torch.Tag] = ()
    autocasts: bool = False  # autocast runs its namesake in PyTorch in 16 bits

    # For `aten::`. The predicates get only the arguments that the dispatcher passes by position.
    keys: tuple[str, ...] = ()  # the dispatch keys, if not those that `takeovers.py` derives
    is_small: Predicate | None = None  # is asked first, and of every call, so it must be quick
    unplanned: Function | None = None  # takes the calls for which the body can have no plan
    reads_values: bool = False  # it may decline a call for a reason that the guard does not hold
    draws: Predicate | None = None  # says whether we and PyTorch would draw different numbers
    is_explained: Predicate | None = None  # says whether to record a call that is left to PyTorch
    has_unchecked_stock: bool = False  # PyTorch's kernel would read out of bounds where ours raises
    # When Python calls the kernel that we replaced, it keeps the GIL, which stalls other threads.
    # This reaches the same code through another operator, or returns None, or raises.
    fallback: Function | None = None

    # For `graph::`. An operator with an epilogue takes it and its one tensor, or None, last.
    takes_layout: bool = False  # the `Layout` of its result comes before the node's arguments
    may_overwrite: bool = False  # its result may take the memory of its last argument
    prepares_weights: bool = False  # it runs once, for a program that owns its weights

    def __post_init__(self) -> None:
        self.name = self.text.partition("(")[0]
        self.namespace, _, self.short_name = self.name.partition("::")
        self.__name__ = self.short_name.partition(".")[0]  # FX prints a node's target by this
        self.has_body = _is_body(self.function)
        self.run: Function = self.planned if self.has_body else self.function  # past the dispatcher
        self.overload: Any = None  # in `torch.ops.opforge`
        self.fake: Function = self.run_on_reference
        self.with_grad: Function = partial(ViaReference.apply, self)

    @cached_property
    def planned(self) -> Planned:
        """Returns the body, together with the cache of its plans."""
        assert self.has_body, f"{self.name} has no body"
        return Planned(
            self.label or self.__name__,
            self.function,
            cpu_only=self.cpu_only,
            allows_dual=self.allows_dual,
            integers=self.integers,
            unread=self.unread,
            otherwise=self.otherwise,
        )

    def __repr__(self) -> str:
        return self.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.overload is None:
            return self.planned.call(args) if self.has_body else self.function(*args)
        if internals.is_exporting_onnx():  # ONNX has no node for ours, but has for the reference's
            return self.run_on_reference(*self.signature.complete(args, kwargs))
        return self.overload(*args, **kwargs)

    def run_on_reference(self, *args: Any) -> Any:
        with routing.reference_only(""):
            return self.run(*args)

    def as_stock(self, *args: Any) -> Any:
        """Calls it with autocast's rule for its namesake in PyTorch. A plain call has no rule."""
        if self.autocasts and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            args = tuple([arg.to(dtype) if routing.is_autocast(arg) else arg for arg in args])
        return self(*args)

    def register_fake(self, fake: Decorated) -> Decorated:
        """Sets the fake kernel. The default runs the function on the reference."""
        self.fake = fake
        return fake

    def register_autograd(self, with_grad: Decorated) -> Decorated:
        """Sets what runs a call that needs gradients. By default they are the reference's."""
        self.with_grad = with_grad
        return with_grad

    def derivative(
        self, *results: str, saves_for: Mapping[str, Sequence[str]] | None = None
    ) -> Callable[[Callable[..., Grads]], Callable[..., Grads]]:
        """Returns a decorator that sets the formula for the gradients: see `from_formula`.

        `results` names the operator's results, if it has other than one named "output".
        """

        def register(formula: Callable[..., Grads]) -> Callable[..., Grads]:
            names = results or ["output"]
            self.with_grad = from_formula(
                self, self.short_name, self.signature.names, names, formula, saves_for or {}
            )
            return formula

        return register

    @property
    def body(self) -> Function:
        """Returns the function, for another body or a compiled step to call with its back end."""
        return self.planned.body

    @cached_property
    def signature(self) -> SchemaArguments:
        namespace = getattr(torch.ops, self.namespace)
        return SchemaArguments(internals.find_overload(namespace, self.short_name))


def _is_body(function: Function) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_varnames[: code.co_argcount][:1] == ("backend",)


OPERATORS: dict[str, Operator] = {}  # by name, such as "aten::mm"


def declared_in(namespace: str) -> list[Operator]:
    return [operator for operator in OPERATORS.values() if operator.namespace == namespace]
