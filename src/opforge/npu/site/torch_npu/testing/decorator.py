import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from opforge.npu.plugin._missing import lacking

__all__ = ["Dtypes", "Formats", "instantiate_tests"]
__getattr__ = lacking(__name__)


def _varying(parameter: str, values: tuple[Any, ...]) -> Callable[[Any], Any]:
    def mark(test: Any) -> Any:
        test.variations = {**getattr(test, "variations", {}), parameter: values}
        return test

    return mark


def Dtypes(*dtypes: Any) -> Callable[[Any], Any]:
    return _varying("dtype", dtypes)


def Formats(*formats: int) -> Callable[[Any], Any]:
    return _varying("npu_format", formats)


def _bound(test: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    def run(self: Any) -> Any:
        return test(self, **arguments)

    functools.update_wrapper(run, test)
    del run.__wrapped__  # type: ignore[attr-defined]  # or pytest would look for fixtures
    return run


def instantiate_tests(cls: Any) -> Any:
    """Makes a test for each combination of `Dtypes` and `Formats`, with `device` if it is asked."""
    for name, test in list(vars(cls).items()):
        if not (name.startswith("test") and callable(test)):
            continue
        variations = dict(sorted(getattr(test, "variations", {}).items()))
        device = {"device": "npu"} if "device" in inspect.signature(test).parameters else {}
        delattr(cls, name)
        for values in itertools.product(*variations.values()):
            suffixes = (
                getattr(value, "__name__", str(value)).rpartition(".")[2] for value in values
            )
            arguments = dict(zip(variations, values, strict=True)) | device
            setattr(cls, "_".join([name, *suffixes]), _bound(test, arguments))
    return cls
