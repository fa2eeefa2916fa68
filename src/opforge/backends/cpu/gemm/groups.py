"""How threads share a product that is cut into groups, whose sizes are known only at run time."""

from collections.abc import Iterator
from typing import NamedTuple

from ....jit import (
    INT64,
    Address,
    Int,
    Split,
    Team,
    Value,
    Variable,
    ceil_div,
    constant,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from .matrices import Extent, Range
from .partitions import Partition


class GroupCosts(NamedTuple):
    matrix_rows: int  # fetching or storing a group's matrix takes as long as multiplying so many
    row_weight: int  # preparing a row takes as long as fetching this many columns


class Groups(NamedTuple):
    ends: Address
    count: Int
    cuts_depth: Int  # or else the rows

    def ranges(self, extent: Extent) -> Iterator[tuple[Value, Range]]:
        """Yields each group and its range, which lies within the extent whatever `ends` holds."""
        total = where(self.cuts_depth != 0, extent.depth, extent.rows)
        start = Variable(0)
        for group in loop(0, self.count):
            stop = minimum(maximum(start.get(), self.ends[group].to(INT64)), total)
            yield group, (start.get(), stop)
            start.set(stop)


def split_groups(split: Split, groups: int) -> Split:
    """Drops a split's tasks unless each has a few groups, since a cut within one repeats work."""
    return split if 2 * split.tasks <= groups else Split(split.threads)


def _where_range(condition: Value, if_true: Range, if_false: Range) -> Range:
    return where(condition, if_true[0], if_false[0]), where(condition, if_true[1], if_false[1])


def own_partitions(
    team: Team, groups: Groups, extent: Extent, granule: Extent, costs: GroupCosts
) -> Iterator[Partition]:
    """Lays the groups' costs end to end, and yields this part's equal stretch of them.

    A group that several threads share is cut along whichever axis repeats less work.
    """
    zero = constant(0, INT64)
    cuts_depth = groups.cuts_depth != 0

    def cost(start: Value, stop: Value) -> Value:
        return where((stop > start) | cuts_depth, stop - start + costs.matrix_rows, 0)

    total_cost = Variable(0)
    for _, bounds in groups.ranges(extent):
        total_cost += cost(*bounds)
    passed = Variable(0)
    for group, bounds in groups.ranges(extent):
        group_cost = cost(*bounds) * team.size
        thread_bounds = ((team.index + end) * total_cost - passed for end in (0, 1))
        stretch = [minimum(maximum(bound, 0), group_cost) for bound in thread_bounds]
        passed += group_cost

        def own_part(start: Value, stop: Value, granule: int) -> Range:
            count = ceil_div(stop - start, granule)
            cuts = (start + count * bound // group_cost * granule for bound in stretch)
            first, last = (minimum(cut, stop) for cut in cuts)
            return first, last

        with when(stretch[0] < stretch[1]):
            rows = _where_range(cuts_depth, (zero, extent.rows), bounds)
            columns = zero, extent.columns
            is_tall = (rows[1] - rows[0]) * costs.row_weight > extent.columns
            yield Partition(
                rows=_where_range(is_tall, own_part(*rows, granule.rows), rows),
                columns=_where_range(is_tall, columns, own_part(*columns, granule.columns)),
                depth=_where_range(cuts_depth, bounds, (zero, extent.depth)),
                batch=group,
                result_index=where(cuts_depth, group, 0),
            )
