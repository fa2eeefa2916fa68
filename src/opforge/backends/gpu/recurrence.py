"""What the two passes of a recurrent layer share: who owns what, and how programs meet.

A program owns some hidden units of some rows of the batch, in one direction, and keeps their state
in registers. The programs with the same rows and direction are a team. Each step ends with every
member publishing its units on a *board*, which is an exchange buffer in global memory. The next
begins with a product over those of the whole team. Teams never hear from each other, and a team of
one needs neither board nor barrier.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import tuning
from .language import Block, Blocks, Int, Pointer, Pointers, dot, loop, rounded, store

# No kernel is compiled for the values of these parameters.
SIZES = "steps", "batch", "runtime_pitch", "first_step", "last_step"
_COUNTER_STRIDE = tl.constexpr(tuning.COUNTER_STRIDE)


class Share(NamedTuple):
    """A program's part of the layer."""

    team: Int
    direction: Int
    batch: Int
    # This is the pitch. Given a constant, the compiler unrolls the loop over streamed weights and
    # keeps every chunk's addresses in registers.
    runtime_pitch: Int
    rows: Block  # (rows, 1)
    units: Block  # (1, units)
    exists: Block  # (rows, units): false past the batch and past the hidden size
    states: Block  # (rows, units) offsets into a (directions, B, H) tensor


@triton.jit
def share_of(program: Int, batch: Int, runtime_pitch: Int, PLAN: tl.constexpr) -> Share:
    team, member = program // PLAN.members, program % PLAN.members
    direction = team % PLAN.directions
    rows = team // PLAN.directions * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    units = member * PLAN.units + tl.arange(0, PLAN.units)[None, :]
    states = (direction.to(tl.int64) * batch + rows) * PLAN.hidden + units
    exists = (rows < batch) & (units < PLAN.hidden)
    return Share(team, direction, batch, runtime_pitch, rows, units, exists, states)


@triton.jit
def for_direction(pointers: Pointers, share: Share) -> Pointer:
    """Picks this program's pointer, given one for each direction."""
    return pointers[0] if share.direction == 0 else pointers[len(pointers) - 1]


@triton.jit
def tokens_at(step: Int, starts: Pointer, steps: Int, share: Share, PLAN: tl.constexpr) -> Blocks:
    """Returns the rows' indices in (tokens, directions), and which elements take this step.

    Each direction counts steps in its own order. None is taken outside the sequence. `starts` has
    the first token of each time and then the number of tokens, or is None if no row ends early.
    """
    time = tl.where(share.direction == 0, step, steps - 1 - step)
    is_inside = (time >= 0) & (time < steps)
    if starts is None:
        start = time.to(tl.int64) * share.batch
        running = tl.where(is_inside, share.batch, 0)
    else:
        start = tl.load(starts + time, is_inside, other=0)
        running = tl.load(starts + time + 1, is_inside, other=0) - start
    tokens = (start + share.rows) * PLAN.directions + share.direction
    return tokens, (share.rows < running) & (share.units < PLAN.hidden)


@triton.jit
def _on_board(
    board: Pointer, step: Int, part: Int, PARTS: tl.constexpr, share: Share, PLAN: tl.constexpr
) -> Block:
    """Returns (rows, 1) pointers into the board, a zeroed (2, directions, B, parts, pitch).

    Two slots are enough: nobody writes for step s + 2 before all have arrived from step s, and by
    then they have read what was written for it.
    """
    slot = ((step & 1) * PLAN.directions + share.direction).to(tl.int64)
    return board + ((slot * share.batch + share.rows) * PARTS + part) * PLAN.pitch


@triton.jit
def publish(
    values: Blocks, step: Int, board: Pointer, arrivals: Pointer, share: Share, PLAN: tl.constexpr
) -> None:
    """Writes (rows, units) blocks for the team to read at `step`, and counts this member in.

    `arrivals` has a counter for each team, which only grows. It is None if a launch takes one step.
    """
    if board is not None:
        for part in tl.static_range(len(values)):
            rows = _on_board(board, step, part, len(values), share, PLAN)
            store(rows + share.units, values[part], share.exists)
    if arrivals is not None:
        # One thread makes the release. The block barrier puts all threads' accesses before it.
        tl.debug_barrier()
        tl.atomic_add(arrivals + share.team * _COUNTER_STRIDE, 1, sem="release", scope="gpu")


@triton.jit
def _wait(step: Int, arrivals: Pointer, share: Share, PLAN: tl.constexpr) -> None:
    """Returns once every member has published for this step.

    One thread polls. Its acquire drops the processor's L1, which may hold an older step's board,
    and the block barrier holds the other threads back until then.
    """
    counter = arrivals + share.team * _COUNTER_STRIDE
    expected = step.to(tl.int64) * PLAN.members
    while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < expected:
        pass
    tl.debug_barrier()


@triton.jit
def weights_at(start: Int, matrices: Pointers, share: Share, PLAN: tl.constexpr) -> Blocks:
    """Loads, for each gate, the right operand that has this program's units as its columns.

    Each matrix is (3, pitch, pitch), with zeros past the hidden size.
    """
    depths = start + tl.arange(0, PLAN.depth)[:, None]
    units = share.units
    rows, columns = (depths, units) if PLAN.is_backward else (units, depths)
    pointers = for_direction(matrices, share) + rows.to(tl.int64) * PLAN.pitch + columns
    inside = (rows < PLAN.pitch) & (columns < PLAN.pitch)
    size: tl.constexpr = PLAN.pitch * PLAN.pitch
    return [tl.load(pointers + gate * size, inside, other=0) for gate in (0, 1, 2)]


@triton.jit
def _published(
    step: Int, start: Int, board: Pointer, PARTS: tl.constexpr, share: Share, PLAN: tl.constexpr
) -> Blocks:
    """Loads the whole team's blocks as left operands. Each is read once, so it bypasses L1."""
    depths = start + tl.arange(0, PLAN.depth)[None, :]
    blocks: Blocks = ()
    inside = (share.rows < share.batch) & (depths < PLAN.pitch)
    for part in tl.static_range(PARTS):
        rows = _on_board(board, step, part, PARTS, share, PLAN)
        blocks += (tl.load(rows + depths, inside, other=0, cache_modifier=".cg"),)
    return blocks


@triton.jit
def _dot(left: Block, right: Block, total: Block, PLAN: tl.constexpr) -> Block:
    """Multiplies with split-K, as a batch of products, since a 16 x 16 tile needs one warp."""
    if PLAN.split > 1:
        warp_depth: tl.constexpr = PLAN.depth // PLAN.split
        left = tl.permute(tl.reshape(left, PLAN.rows, PLAN.split, warp_depth), 1, 0, 2)
        right = tl.reshape(right, PLAN.split, warp_depth, PLAN.units)
    return dot(left, right, total)


@triton.jit
def _multiplied(totals: Blocks, operands: Blocks, weights: Blocks, PLAN: tl.constexpr) -> Blocks:
    """Adds the gates' products to the totals.

    Forward, one operand makes a total for each gate. Backward, the gates' operands make one total.
    """
    if len(operands) == 1:
        return [_dot(operands[0], weights[gate], totals[gate], PLAN) for gate in (0, 1, 2)]
    else:
        total = totals[0]
        for gate in tl.static_range(3):
            total = _dot(operands[gate], weights[gate], total, PLAN)
        return (total,)


@triton.jit
def _joined(total: Block, PLAN: tl.constexpr) -> Block:
    """Adds up the warps' parts of a product.

    After `tl.sum` every warp would hold the whole result, and would repeat all that follows.
    Splitting off pairs makes one trip through shared memory, and leaves each thread its own.
    """
    if PLAN.split > 1:
        total = tl.permute(total, 1, 2, 0)
        for _ in tl.static_range(PLAN.split.bit_length() - 1):
            even, odd = tl.split(tl.reshape(total, PLAN.rows, PLAN.units, total.shape[2] // 2, 2))
            total = even + odd
    return tl.reshape(total, PLAN.rows, PLAN.units)


@triton.jit
def products(
    values: Blocks,
    step: Int,
    resident: Blocks,
    matrices: Pointers,
    board: Pointer,
    arrivals: Pointer,
    share: Share,
    PLAN: tl.constexpr,
) -> Blocks:
    """Returns the team's values for this step times the hidden weights, as (rows, units) blocks.

    `values` are this member's. `resident` has its weights, or is None if they are too many.
    """
    if PLAN.split == 1:
        zeros = tl.full((PLAN.rows, PLAN.units), 0, tl.float32)
    else:
        zeros = tl.full((PLAN.split, PLAN.rows, PLAN.units), 0, tl.float32)
    totals = (zeros,) if PLAN.is_backward else (zeros, zeros, zeros)
    if arrivals is not None:
        _wait(step, arrivals, share, PLAN)
    if board is None:
        operands = [rounded(value, matrices[0].dtype.element_ty) for value in values]
        totals = _multiplied(totals, operands, resident, PLAN)
    elif resident is not None:
        totals = _multiplied(
            totals, _published(step, 0, board, len(values), share, PLAN), resident, PLAN
        )
    else:
        for start in loop(0, share.runtime_pitch, PLAN.depth):
            operands = _published(step, start, board, len(values), share, PLAN)
            totals = _multiplied(totals, operands, weights_at(start, matrices, share, PLAN), PLAN)
    return [_joined(total, PLAN) for total in totals]
