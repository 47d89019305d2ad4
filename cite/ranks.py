"""Share work among the processes of one run. In a single process, all of this is plain."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import distributed

from cite.errors import CiteError


def count() -> int:
    return distributed.get_world_size() if _joined() else 1


def own() -> int:
    return distributed.get_rank() if _joined() else 0


def is_main() -> bool:
    return own() == 0


def share[Item](items: Sequence[Item]) -> Sequence[Item]:
    """This rank's items. Each item goes to exactly one rank."""
    return items[own() :: count()]


def gather[Result](value: Result) -> list[Result]:
    """Every rank's value, once all have got here."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value)
    return values


def on_main[Result](work: Callable[[], Result]) -> Result:
    """Do something once. Every rank gets its result, or its error."""
    if count() == 1:
        return work()
    outcome: Any = None
    if is_main():
        try:
            outcome = work()
        except CiteError as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, CiteError):
        raise outcome
    return outcome


def map_shared[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """`map`, with each item done on one rank, and all results in order on every rank."""
    for start in range(0, len(items), count()):
        for results in gather([work(item) for item in share(items[start : start + count()])]):
            yield from results


def _joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()
