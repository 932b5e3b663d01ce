"""Where the elements of a reference's tensor lie in the program, found from their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipuverify._budget.formats import Array
from ipuverify._device.emulator.capturing.tensors import CapturedTensor
from ipuverify._diagnosis.locate.cuts import DISTINCTIVE, Cut, Shape, cuts

# Additive masks are -1e4, -65504 or -3e38, and all mean the same to a softmax.
MASKED = -5e3
# Blocks are compared by their unlikeness: about the square of their relative difference, once a
# gain and an offset are taken out. Rounding leaves less than the first figure, even in bfloat16.
# The others are the most for the blocks of a fine cut, and for any blocks.
ALIKE, _FINE, _LOOSE = 2e-4, 0.02, 0.85
# Differences in unlikeness below this are noise.
_NOISE = 1e-7
# A block that is this many times more unlike than a rival is not the partner.
_OUTDONE = 30
# A likeness must be e^8 times rarer than the best that chance would give.
_SIGNIFICANT = 8
# The largest table of unlikenesses that is worked out: 64 MB.
_MOST_COMPARISONS = 1 << 23
# Before a table larger than the first figure is worked out, this many of its rows and columns are.
_WORTH_A_PROBE, _PROBES = 2048, 4
# How many cuts are tried on a tensor that is an unlikely partner.
_OBVIOUS = 2
# Fewer elements than this correlate by chance, so they must be close as they stand.
_PATTERN = 8


class Holder(NamedTuple):
    """One distinct array of a program's tensor, and the replicas that hold it."""

    tensor: CapturedTensor
    row: int
    replicas: tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """Blocks of one shape, by where each starts in the flat arrays of the two sides."""

    holder: Holder
    block: Shape
    ours: Array
    theirs: Array


@dataclass(frozen=True)
class Layout:
    """Where a reference's tensor lies in the program. "Ours" is always the reference's side, and
    "theirs" the program's. Pieces that cover the same elements of the reference are copies.

    Attributes:
        share: of the reference's elements that have a place.
        unlikeness: the mean over the blocks.
        whole: whether every block had a partner on its merits, and none by elimination.
        shuffled: whether the program has some axis in another order, as with exchanged heads.
    """

    cut: Cut
    pieces: tuple[Piece, ...]
    share: float
    unlikeness: float
    whole: bool
    shuffled: bool = False

    @cached_property
    def tensors(self) -> tuple[CapturedTensor, ...]:
        return tuple(dict.fromkeys(piece.holder.tensor for piece in self.pieces))

    @property
    def in_order(self) -> bool:
        """Whether each array has its elements in the reference's order."""
        return not self.shuffled and not self.cut.transposes

    def ours(self, flat: Array, piece: Piece) -> Array:
        """A view that `piece.ours` indexes, to read or write its blocks."""
        return _blocks(flat, piece.block, self.cut.reference.strides)

    def theirs(self, flat: Array, piece: Piece) -> Array:
        return _blocks(flat, piece.block, self.cut.program.strides)

    def overlaps(self, other: "Layout") -> bool:
        """Whether `other` takes most of the program's elements that this one does."""
        taken = total = 0
        for piece in self.pieces:
            used = np.zeros(math.prod(piece.holder.tensor.shape), bool)
            for rival in other.pieces:
                if _same_bytes(rival.holder, piece.holder):
                    other.theirs(used, rival)[rival.theirs] = True
            mine = self.theirs(used, piece)[piece.theirs]
            taken, total = taken + int(np.count_nonzero(mine)), total + mine.size
        return 2 * taken > total


def _same_bytes(one: Holder, other: Holder) -> bool:
    stored = one.tensor.rows[one.row] == other.tensor.rows[other.row]
    return stored and one.tensor.shape == other.tensor.shape


def _blocks(flat: Array, block: Shape, strides: Shape) -> Array:
    span = sum((length - 1) * stride for length, stride in zip(block, strides, strict=True))
    steps = [flat.itemsize * stride for stride in (1, *strides)]
    return np.lib.stride_tricks.as_strided(flat, (flat.size - span, *block), steps)


def find_layout(
    ours: Array,
    shape: Shape,
    theirs: dict[Holder, Array],
    likeliest: Cut | None = None,
    *,
    thorough: bool = True,
) -> Layout | None:
    """The layout that places most of `ours`, and among those the closest. Arrays are flat.

    The holders are those of one tensor, or of several runs of one op.
    """
    tensor = next(iter(theirs)).tensor
    room = len(theirs) * math.prod(tensor.shape) / ours.size
    options = cuts(shape, tensor.shape)[: None if thorough else _OBVIOUS]
    best = None
    for cut in (likeliest, *(each for each in options if each is not likeliest)):
        if cut is None or cut.comparisons * len(theirs) > _MOST_COMPARISONS:
            continue
        if _is_coincidence(cut, room):
            continue
        layout = _fit(cut, ours, shape, theirs)
        if layout and (best is None or _rank(layout) > _rank(best)):
            best = layout
        enough = 0 if cut is likeliest else min(1, room)
        if best and best.whole and best.unlikeness < ALIKE and best.share >= enough:
            break
    return best


def _is_coincidence(cut: Cut, room: float) -> bool:
    """A few numbers turn up somewhere in any tensor that is much larger."""
    size = math.prod(cut.block)
    if size < DISTINCTIVE:
        return room < 1 / 2 or len(cut.program_starts) > DISTINCTIVE
    return size < 2 * _PATTERN and room < 1 / _PATTERN


def _rank(layout: Layout) -> tuple[float, float]:
    # A fine cut has more freedom, so it must do clearly better.
    return layout.share, -layout.unlikeness * (4 if layout.cut.fine else 1)


def _fit(cut: Cut, ours: Array, shape: Shape, theirs: dict[Holder, Array]) -> Layout | None:
    samples = cut.samples
    a = _features(ours.take(cut.reference_starts[:, None] + samples.ours, mode="clip"))
    a[samples.short] *= samples.present
    places = cut.program_starts[:, None] + samples.theirs
    b = _features(np.concatenate([flat[places] for flat in theirs.values()]))
    limit = min(_FINE if cut.fine else _LOOSE, _by_chance(a.shape[1], len(a) * len(b)))
    close = _FINE / 2 if cut.comparisons <= DISTINCTIVE else ALIKE
    limit = max(limit, close)
    if len(a) * len(b) > _WORTH_A_PROBE and not (_recur(a, b, limit) or _recur(b, a, limit)):
        return None
    unlike = _unlikeness(a, b, close, empty=float(cut.fine or len(a) > len(b)))
    if not unlike.min() < limit:
        return None
    unlike = unlike.reshape(len(a), len(theirs), len(places))
    partners, distances = unlike.argmin(2), unlike.min(2)
    holders = list(theirs)
    matched = (distances < limit) & _mutual(unlike, partners, distances, holders)
    blank = np.asarray(~b.reshape(len(theirs), -1).any(1))
    if not matched[a.any(1)].any() and a.any():
        return None
    placed = {
        holder: (np.flatnonzero(kept), partners[kept, h])
        for h, (holder, kept) in enumerate(zip(holders, matched.T, strict=True))
    }
    count = int(matched.sum())
    placed = _completed(placed, unlike, blank)
    pieces = [piece for holder in placed for piece in _pieces(cut, holder, *placed[holder])]
    covered = np.unique(np.concatenate([blocks for blocks, _ in placed.values()]))
    guessed = sum(len(blocks) for blocks, _ in placed.values()) - count
    if guessed > count and a.shape[1] < _PATTERN:
        return None
    spare = any(len(np.unique(used)) < len(places) for _, used in placed.values())
    if cut.fine and spare and len(covered) < len(a):
        return None  # a few rows that agree by coincidence, such as the first token's
    return Layout(
        cut,
        tuple(pieces),
        share=float(cut.extents[covered].prod(1).sum() / ours.size),
        unlikeness=float(distances[matched].sum() + guessed) / (count + guessed),
        whole=not guessed,
        shuffled=not guessed and _is_shuffled(cut, shape, placed),
    )


def _features(blocks: Array) -> Array:
    wide = blocks.astype(np.float64)
    wide[~((wide > MASKED) & (wide < np.inf))] = 0
    return wide


def _recur(a: Array, b: Array, limit: float) -> bool:
    """Whether a few blocks of `a`, taken from all over it, mostly have their like in `b`."""
    probes = a[len(a) // (2 * _PROBES) :: -(-len(a) // _PROBES)]
    recurring = np.count_nonzero(_unlikeness(probes, b, ALIKE, 1).min(1) < limit)
    return 2 * int(recurring) >= len(probes)


def _unlikeness(a: Array, b: Array, near: float, empty: float) -> Array:
    """Of each row of `a` and each of `b`. `empty` is that of two rows of zeros."""
    count = a.shape[1]
    products = a @ b.T
    squares = np.einsum("ij,ij->i", a, a)[:, None], np.einsum("ij,ij->i", b, b)
    sizes = squares[0] + squares[1]
    distance = np.abs(np.where(sizes > 0, 1 - 2 * products / sizes, empty))
    # Values that hardly vary, and very few values, have no pattern but can still be close.
    close = np.where(distance < near, distance, 1)
    if count < _PATTERN:
        return close
    sums = a.sum(1)[:, None], b.sum(1)
    covariance = products - sums[0] * sums[1] / count
    spreads = [square - total**2 / count for square, total in zip(squares, sums, strict=True)]
    first, second = (
        np.where(spread > 1e-12 * square, 1 / spread, 0)
        for spread, square in zip(spreads, squares, strict=True)
    )
    # A wrong sign is a fault, but a falling trend is only that of a reciprocal or the like.
    related = (covariance > 0) | (distance > 1.9)
    explained = np.square(covariance) * related * first * second
    # The last term tells a block from its own multiples.
    return np.abs(np.minimum(1 - explained, close)) + 1e-4 * distance


def _by_chance(count: int, comparisons: int) -> float:
    """The unlikeness that unrelated blocks of `count` elements stay above."""
    rarity = math.log(comparisons) + _SIGNIFICANT
    if count < _PATTERN:
        return 2 * ALIKE
    return max(2 * ALIKE, math.exp(-2 * rarity / (count - 2)))


def _mutual(unlike: Array, partners: Array, distances: Array, holders: list[Holder]) -> Array:
    """[our blocks, holders]: where neither block of a match has a far better one."""
    rivals = unlike.min(0)[np.arange(len(holders)), partners]
    kept = distances <= 2 * rivals + _NOISE
    outdone = distances > _OUTDONE * distances.min(1, keepdims=True) + _NOISE
    # A holder that has nothing better to offer is a copy that went wrong, and stays.
    kept &= ~(outdone & (kept & ~outdone).any(0) & _sharded(kept & ~outdone))
    # Another run of the op is no copy, however near it comes, unless it has the very same values.
    second = distances > 1.001 * distances.min(1, keepdims=True) + _NOISE**2
    for tensor in dict.fromkeys(holder.tensor for holder in holders):
        own = np.array([holder.tensor is tensor for holder in holders])
        kept[np.ix_(second[:, own].all(1), own)] = False
    return kept


def _sharded(matched: Array) -> Array:
    """The holders that have less than half of the reference."""
    return 2 * matched.sum(0) <= len(matched)


Placed = dict[Holder, tuple[Array, Array]]


def _completed(placed: Placed, unlike: Array, blank: Array) -> Placed:
    """Places by elimination what is too wrong to be recognised, so that it is judged too."""
    missing = np.setdiff1d(np.arange(len(unlike)), np.concatenate([b for b, _ in placed.values()]))
    if len(missing):
        return _filled(placed, missing, unlike.shape[2])
    found = {holder: each for holder, each in placed.items() if len(each[0])}
    tensors = {holder.tensor for holder in found}
    split = all(len(blocks) < len(unlike) for blocks, _ in found.values())
    copies = {}
    for h, holder in enumerate(placed):
        # A shard of nothing but padding is no copy.
        if holder not in found and holder.tensor in tensors and not (split and blank[h]):
            options = list(found.values())
            distances = [unlike[ours, h, theirs].mean() for ours, theirs in options]
            copies[holder] = options[np.argmin(distances)]
    return found | copies | _damaged_copies(found, len(unlike))


def _damaged_copies(found: Placed, count: int) -> Placed:
    """Beside a replica that has all `count` blocks, one that has only some in those places."""
    complete = {holder.tensor: each for holder, each in found.items() if len(each[0]) == count}
    copies = {}
    for holder, (ours, theirs) in found.items():
        whole = complete.get(holder.tensor)
        if whole and np.array_equal(whole[1][ours], theirs):
            copies[holder] = whole
    return copies


def _filled(placed: Placed, missing: Array, places: int) -> Placed:
    placed = _surplus_apart(placed)
    taken = np.concatenate([theirs for _, theirs in placed.values()])
    spare = places * len(placed) - sum(len(np.unique(theirs)) for _, theirs in placed.values())
    # Unless the counts agree, a place that no holder uses is padding or another tensor's.
    live = np.arange(places) if spare == len(missing) else np.unique(taken)
    filled = {}
    for holder, (ours, theirs) in placed.items():
        free = np.setdiff1d(live, theirs)[: len(missing)]
        ours, theirs = np.append(ours, missing[: len(free)]), np.append(theirs, free)
        missing = missing[len(free) :]
        if len(ours):
            filled[holder] = np.sort(ours), theirs[np.argsort(ours)]
    return filled


def _surplus_apart(placed: Placed) -> Placed:
    """A shard that was given another's data shares its array. It is taken as a holder of none."""
    fewest: dict[CapturedTensor, int] = {}
    for holder in sorted(placed, key=lambda each: -len(each.replicas)):
        fewest[holder.tensor] = len(holder.replicas)
    apart, none = {}, np.zeros(0, np.int64)
    for holder, each in placed.items():
        usual = fewest[holder.tensor]
        if len(holder.replicas) != 2 * usual:
            apart[holder] = each
            continue
        apart[holder._replace(replicas=holder.replicas[::2])] = each
        apart[holder._replace(replicas=holder.replicas[1::2])] = none, none
    return apart


def _is_shuffled(cut: Cut, shape: Shape, placed: Placed) -> bool:
    if any(len(np.unique(theirs)) < len(theirs) for _, theirs in placed.values()):
        return False  # equal blocks have no order
    positions = np.full(len(cut.reference_starts), np.nan)
    for number, (ours, theirs) in reversed(list(enumerate(placed.values()))):
        positions[ours] = number * len(cut.program_starts) + theirs
    # Along the tensor's own axes, which a cut may have merged.
    lengths = [len(np.unique(i)) for i in np.unravel_index(cut.reference_starts, shape or (1,))]
    grid = positions.reshape(lengths if math.prod(lengths) == len(positions) else -1)
    return any((np.diff(grid, axis=axis) < 0).any() for axis in range(grid.ndim))


def _pieces(cut: Cut, holder: Holder, ours: Array, theirs: Array) -> Sequence[Piece]:
    whole = Piece(holder, cut.block, cut.reference_starts[ours], cut.program_starts[theirs])
    extents = cut.extents[ours]
    if (extents == cut.block).all():
        return [whole]
    shapes = {
        tuple(map(int, block)): (extents == block).all(1) for block in np.unique(extents, axis=0)
    }
    return [
        replace(whole, block=block, ours=whole.ours[chosen], theirs=whole.theirs[chosen])
        for block, chosen in shapes.items()
    ]
