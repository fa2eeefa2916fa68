"""What the two passes of a recurrent layer share: who owns what, and how programs meet.

A program owns some hidden units of some rows of the batch, in one direction, and keeps their state
in registers. The programs with the same rows and direction are a team. Each step ends with every
member publishing its units on a board, and the next begins with a product over those of the whole
team. Teams never hear from each other, and a team of one needs neither board nor barrier.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import tuning
from .language import Block, Blocks, Int, Pointer, Pointers, dot, loop, rounded, store

SIZES = "steps", "batch", "reach", "first_step", "last_step"  # nothing is compiled for these
_COUNTER_STRIDE = tl.constexpr(tuning.COUNTER_STRIDE)


class Share(NamedTuple):
    """A program's part of the layer."""

    team: Int
    direction: Int
    batch: Int
    # The pitch again. Given a constant, the compiler unrolls the loop over streamed weights and
    # keeps every chunk's addresses in registers.
    reach: Int
    rows: Block  # (rows, 1)
    units: Block  # (1, units)
    exists: Block  # (rows, units): false past the batch and past the hidden size
    states: Block  # (rows, units) offsets into a (directions, B, H) tensor


@triton.jit
def share_of(program: Int, batch: Int, reach: Int, LAYER: tl.constexpr) -> Share:
    team, member = program // LAYER.members, program % LAYER.members
    direction = team % LAYER.directions
    rows = team // LAYER.directions * LAYER.rows + tl.arange(0, LAYER.rows)[:, None]
    units = member * LAYER.units + tl.arange(0, LAYER.units)[None, :]
    states = (direction.to(tl.int64) * batch + rows) * LAYER.hidden + units
    exists = (rows < batch) & (units < LAYER.hidden)
    return Share(team, direction, batch, reach, rows, units, exists, states)


@triton.jit
def own(pointers: Pointers, share: Share) -> Pointer:
    """Of one pointer for each direction, this program's."""
    return pointers[0] if share.direction == 0 else pointers[len(pointers) - 1]


@triton.jit
def tokens_at(step: Int, starts: Pointer, steps: Int, share: Share, LAYER: tl.constexpr) -> Blocks:
    """Where the rows are in a (tokens, directions) array, and which elements take this step.

    Each direction counts steps in its own order. None is taken outside the sequence. `starts` has
    the first token of each time and then the number of tokens, or is None if no row ends early.
    """
    time = tl.where(share.direction == 0, step, steps - 1 - step)
    is_inside = (time >= 0) & (time < steps)
    if starts is None:
        start, running = time.to(tl.int64) * share.batch, tl.where(is_inside, share.batch, 0)
    else:
        start = tl.load(starts + time, is_inside, other=0)
        running = tl.load(starts + time + 1, is_inside, other=0) - start
    tokens = (start + share.rows) * LAYER.directions + share.direction
    return tokens, (share.rows < running) & (share.units < LAYER.hidden)


@triton.jit
def _on_board(
    board: Pointer, step: Int, part: Int, PARTS: tl.constexpr, share: Share, LAYER: tl.constexpr
) -> Block:
    """(rows, 1) pointers into the board, which is (2, directions, B, parts, pitch) and starts as 0.

    Two slots are enough: nobody writes for step s + 2 before all have arrived from step s, and by
    then they have read what was written for it.
    """
    slot = ((step & 1) * LAYER.directions + share.direction).to(tl.int64)
    return board + ((slot * share.batch + share.rows) * PARTS + part) * LAYER.pitch


@triton.jit
def publish(
    values: Blocks, step: Int, board: Pointer, arrivals: Pointer, share: Share, LAYER: tl.constexpr
) -> None:
    """Writes (rows, units) blocks for the team to read at `step`, and counts this member in.

    `arrivals` has a counter for each team, which only grows. It is None if a launch takes one step.
    """
    if board is not None:
        for part in tl.static_range(len(values)):
            rows = _on_board(board, step, part, len(values), share, LAYER)
            store(rows + share.units, values[part], share.exists)
    if arrivals is not None:
        # One thread makes the release. The block barrier puts all threads' accesses before it.
        tl.debug_barrier()
        tl.atomic_add(arrivals + share.team * _COUNTER_STRIDE, 1, sem="release", scope="gpu")


@triton.jit
def _wait(step: Int, arrivals: Pointer, share: Share, LAYER: tl.constexpr) -> None:
    """Returns once every member has published for this step.

    One thread polls. Its acquire drops the processor's L1, which may hold an older step's board,
    and the block barrier holds the other threads back until then.
    """
    counter, expected = arrivals + share.team * _COUNTER_STRIDE, step.to(tl.int64) * LAYER.members
    while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < expected:
        pass
    tl.debug_barrier()


@triton.jit
def weights_at(start: Int, matrices: Pointers, share: Share, LAYER: tl.constexpr) -> Blocks:
    """For each gate, the right operand that has this program's units as its columns.

    Each matrix is (3, pitch, pitch), with zeros past the hidden size.
    """
    depths, units = start + tl.arange(0, LAYER.depth)[:, None], share.units
    rows, columns = (depths, units) if LAYER.is_backward else (units, depths)
    pointers = own(matrices, share) + rows.to(tl.int64) * LAYER.pitch + columns
    inside = (rows < LAYER.pitch) & (columns < LAYER.pitch)
    size: tl.constexpr = LAYER.pitch * LAYER.pitch
    return [tl.load(pointers + gate * size, inside, other=0) for gate in (0, 1, 2)]


@triton.jit
def _published(
    step: Int, start: Int, board: Pointer, PARTS: tl.constexpr, share: Share, LAYER: tl.constexpr
) -> Blocks:
    """The whole team's blocks, as left operands. Each is read once, so L1 need not keep it."""
    depths = start + tl.arange(0, LAYER.depth)[None, :]
    blocks: Blocks = ()
    inside = (share.rows < share.batch) & (depths < LAYER.pitch)
    for part in tl.static_range(PARTS):
        rows = _on_board(board, step, part, PARTS, share, LAYER)
        blocks += (tl.load(rows + depths, inside, other=0, cache_modifier=".cg"),)
    return blocks


@triton.jit
def _dot(left: Block, right: Block, total: Block, LAYER: tl.constexpr) -> Block:
    """A 16 x 16 tile is work for one warp, so warps split the summed axis: a batch of products."""
    if LAYER.split > 1:
        each: tl.constexpr = LAYER.depth // LAYER.split
        left = tl.permute(tl.reshape(left, LAYER.rows, LAYER.split, each), 1, 0, 2)
        right = tl.reshape(right, LAYER.split, each, LAYER.units)
    return dot(left, right, total)


@triton.jit
def _multiplied(totals: Blocks, operands: Blocks, weights: Blocks, LAYER: tl.constexpr) -> Blocks:
    """Forward, one operand makes a total for each gate. Backward, the gates' operands make one."""
    if len(operands) == 1:
        return [_dot(operands[0], weights[gate], totals[gate], LAYER) for gate in (0, 1, 2)]
    else:
        total = totals[0]
        for gate in tl.static_range(3):
            total = _dot(operands[gate], weights[gate], total, LAYER)
        return (total,)


@triton.jit
def _joined(total: Block, LAYER: tl.constexpr) -> Block:
    """Adds up the warps' parts of a product.

    After `tl.sum` every warp would hold the whole result, and would repeat all that follows.
    Splitting off pairs makes one trip through shared memory, and leaves each thread its own.
    """
    if LAYER.split > 1:
        total = tl.permute(total, 1, 2, 0)
        for _ in tl.static_range(LAYER.split.bit_length() - 1):
            even, odd = tl.split(tl.reshape(total, LAYER.rows, LAYER.units, total.shape[2] // 2, 2))
            total = even + odd
    return tl.reshape(total, LAYER.rows, LAYER.units)


@triton.jit
def products(
    values: Blocks,
    step: Int,
    resident: Blocks,
    matrices: Pointers,
    board: Pointer,
    arrivals: Pointer,
    share: Share,
    LAYER: tl.constexpr,
) -> Blocks:
    """The team's values for this step times the hidden weights, as (rows, units) blocks.

    `values` are this member's. `resident` has its weights, or is None if they are too many.
    """
    if LAYER.split == 1:
        zeros = tl.full((LAYER.rows, LAYER.units), 0, tl.float32)
    else:
        zeros = tl.full((LAYER.split, LAYER.rows, LAYER.units), 0, tl.float32)
    totals = (zeros,) if LAYER.is_backward else (zeros, zeros, zeros)
    if arrivals is not None:
        _wait(step, arrivals, share, LAYER)
    if board is None:
        operands = [rounded(value, matrices[0].dtype.element_ty) for value in values]
        totals = _multiplied(totals, operands, resident, LAYER)
    elif resident is not None:
        totals = _multiplied(
            totals, _published(step, 0, board, len(values), share, LAYER), resident, LAYER
        )
    else:
        for start in loop(0, share.reach, LAYER.depth):
            operands = _published(step, start, board, len(values), share, LAYER)
            totals = _multiplied(totals, operands, weights_at(start, matrices, share, LAYER), LAYER)
    return [_joined(total, LAYER) for total in totals]
