"""How an entry joins the suite."""

from collections.abc import Callable, Sequence

from ..trials import Case, ContractEntry

ENTRIES: dict[str, ContractEntry] = {}
Shape = tuple[int, ...]

WIDTHS = 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129


def entry(
    *cases: Case, triton: Sequence[Case] | None = (), covers: Sequence[str] = ()
) -> Callable[[Callable[..., None]], None]:
    """Registers a test under its function's name, which is an operator's. It `covers` any others.

    `triton` is None where Triton has no kernel.
    """

    def register(run: Callable[..., None]) -> None:
        ENTRIES[run.__name__] = ContractEntry(run, cases, triton, (run.__name__, *covers))

    return register


def entries_for(backend: str) -> dict[str, ContractEntry]:
    return {
        name: found
        for name, found in ENTRIES.items()
        if backend != "triton" or found.triton_cases is not None
    }
