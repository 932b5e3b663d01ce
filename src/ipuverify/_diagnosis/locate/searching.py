"""Finds the partner of a reference's tensor among the program's."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ipuverify._budget import Budget, Limits, Verdict, VerdictStatus
from ipuverify._budget.formats import FORMATS, Array
from ipuverify._budget.observing import Trace
from ipuverify._device.emulator.capturing.tensors import CapturedTensor, TensorRole
from ipuverify._diagnosis.locate import allowances
from ipuverify._diagnosis.locate.cuts import Cut
from ipuverify._diagnosis.locate.gathering import GROSS, Gathered
from ipuverify._diagnosis.locate.layouts import ALIKE, MASKED, Layout, find_layout
from ipuverify._diagnosis.locate.nodes import Node, Partners
from ipuverify._diagnosis.locate.pairs import Pair, judged, nearest_scale, round_scale
from ipuverify._diagnosis.locate.program import CapturedProgram, contents, is_stored, magnitudes_of
from ipuverify._diagnosis.symptoms import FEW, describe_error


class Family(NamedTuple):
    """The runs of one op that may hold a tensor's values between them."""

    tensors: list[CapturedTensor]
    likely: bool = True


# How many of the program's ops may lie between two pairs: a norm that is spelt out has nine. In a
# dump, which has no dataflow, other branches' tensors lie between them too.
_DEPTH, _DUMP_DEPTH = 10, 16
# A partner is likely within this many ops, or a few more if the reference has left some unpaired.
_NEAR = 3
# The logarithm of the factor by which magnitudes may differ: for an unlikely partner, once there is
# another and before, and for a likely one to be searched in full.
_CLOSELY, _ROUGHLY, _FAR = 0.1, 0.4, 1.5
# A site is not looked at again for an op that it has twice had nothing to do with.
_STRIKES = 2
# After this many unpaired steps of the reference, the program has either fused them or gone wrong.
# Either way, the next pair is one that comes straight from an earlier pair.
_LOST = 8
# There, a tensor needs this many elements to be recognised.
_TELLING = 64
# Values that are more unlike than this cannot pass, so only the likeliest of them are judged.
_HOPELESS = 0.05
# Operands up to this size are rounded when a step is run again with fewer bits.
_SMALL = 1 << 20


class Search:
    """Remembers what it learns of each site, so that only the first layers cost a search."""

    def __init__(self, program: CapturedProgram, limits: Callable[[torch.dtype], Limits]) -> None:
        self.program, self.limits = program, limits
        self.latest: tuple[CapturedTensor, ...] = ()
        self.cuts: dict[Hashable, dict[Hashable, Cut]] = defaultdict(dict)
        self.shares: dict[Hashable, float] = {}
        self.strikes: Counter[tuple[Hashable, Hashable]] = Counter()
        self._claims: dict[Hashable, list[Node]] = defaultdict(list)

    def partners(
        self, node: Node, trace: Trace, families: Iterable[Family] | None = None
    ) -> Partners:
        """Given `families`, as for a result, those are tried in full, and at their face value."""
        with np.errstate(all="ignore"):
            found = _Attempt(self, node, trace, strict=families is not None).run(families)
        for pair in found.passing:
            self.cuts[node.place.site][self.program.site(pair.tensor)] = pair.layout.cut
        if found.passing:
            self.shares[node.place.site] = max(found.share, self.shares.get(node.place.site, 0))
        return found

    def claim(self, node: Node) -> None:
        for pair in node.partners.anchors:
            for tensor in pair.layout.tensors:
                self._claims[contents(tensor)].append(node)
            if not node.is_leaf and not is_stored(pair.tensor):
                self.latest = pair.layout.tensors

    def is_claimed(self, layout: Layout, *, but: Node | None = None) -> bool:
        """Whether these values are another tensor's partner, and so no evidence of a fault."""
        rivals = (
            node for node in self._claims.get(contents(layout.tensors[0]), ()) if node is not but
        )
        return any(layout.overlaps(p.layout) for node in rivals for p in node.partners.anchors)

    def looks(self, node: Node, pair: Pair, trace: Trace, mesh: dict[str, int]) -> tuple[str, ...]:
        if pair.verdict.status != VerdictStatus.FAIL:
            return ()
        with np.errstate(all="ignore"):
            attempt = _Attempt(self, node, trace, strict=False)
            gathered = attempt.gathered(pair.layout)
            limits = self.limits(gathered.dtype)
            evidence = gathered.evidence(attempt.budget(gathered), limits, pair.scale)
        return tuple(describe_error([evidence], mesh))

    def families(self, node: Node) -> Iterator[Family]:
        """The likeliest first."""
        program = self.program
        flowing = [each for each in node.upstream if not is_stored(_held(each)[0])]
        if flowing:
            starts = _held(flowing[0])
        else:
            if node.tensor is not None and node.tensor.numel() <= _SMALL:
                tables = program.tables(self.latest)
                yield from (Family([t]) for t in tables if t.origin.role is TensorRole.CONSTANT)
            starts = [tensor for each in node.upstream for tensor in _held(each)]
            starts += self.latest if node.is_leaf and self.latest else program.inputs
        if program.has_dataflow:
            # A partner comes after each of the pairs before it, so the latest one leads there.
            # The others' own users are tried too, as that one may have led nowhere.
            starts += [twin for tensor in starts for twin in program.twins(tensor)]
            others = (tensor for each in flowing[1:] for tensor in _held(each))
            depth = _DEPTH if node.gap < _LOST else _NEAR - 1
            levels = itertools.chain(program.after(starts, depth), program.after(others, 1))
        else:
            starts = [*starts[:1], *self.latest] or [program.tensors[0]]
            depth = _DUMP_DEPTH
            levels = itertools.chain([starts[-1:]], program.after(starts, depth))
        near = _NEAR + min(node.gap, _NEAR - 1)
        for distance, level in enumerate(levels):
            likely = not near <= distance < depth
            if node.is_leaf and program.has_dataflow:
                level = [stored for each in level for stored in program.stored_for(each)]
            yield from self.grouped(level, likely)
        if node.is_leaf or not flowing:
            yield from (Family([table], likely=False) for table in program.tables(self.latest))

    def grouped(self, tensors: Iterable[CapturedTensor], likely: bool = True) -> Iterator[Family]:
        families: dict[Hashable, list[CapturedTensor]] = defaultdict(list)
        for tensor in dict.fromkeys(tensors):
            alone = not self.program.has_dataflow or is_stored(tensor)
            families[tensor if alone else self.program.site(tensor)].append(tensor)
        return (Family(each, likely) for each in families.values())


def _held(node: Node) -> list[CapturedTensor]:
    return [tensor for pair in node.partners.anchors for tensor in pair.layout.tensors]


class _Attempt:
    """One search, for one node."""

    def __init__(self, search: Search, node: Node, trace: Trace, *, strict: bool) -> None:
        assert node.tensor is not None
        self.search, self.node, self.trace, self.strict = search, node, trace, strict
        self.program, self.tensor, self.shape = (
            search.program,
            node.tensor,
            tuple(node.tensor.shape),
        )
        self.passing: list[Pair] = []
        self.others: list[Layout] = []
        self.searched: list[Hashable] = []
        self._judged: dict[int, Pair] = {}
        self._covered: Array | None = None
        self._budgets: dict[torch.dtype, Budget] = {}

    @cached_property
    def values(self) -> Array:
        if not self.node.is_leaf:
            return self.expected
        # A weight is four times as large in float64.
        stored = self.tensor.detach()
        return (stored.float() if stored.dtype == torch.bfloat16 else stored).reshape(-1).numpy()

    @cached_property
    def expected(self) -> Array:
        return np.ascontiguousarray(self.trace.value(self.tensor)).reshape(-1)

    @cached_property
    def magnitudes(self) -> Array:
        return magnitudes_of(self.values)

    @cached_property
    def scales(self) -> set[float]:
        inherited = (pair.scale for each in self.node.upstream for pair in each.partners.anchors)
        return {1.0} if self.strict or self.node.is_leaf else {1.0, *inherited}

    def run(self, families: Iterable[Family] | None) -> Partners:
        # Far from any pair, a few numbers such as a norm's variances would match by chance.
        adrift = self.node.gap >= _LOST and self.values.size < _TELLING
        if not self.strict and (adrift or (not self.node.upstream and self._is_a_mask())):
            return Partners()
        tried: set[CapturedTensor] = set()
        enough = 1.0 if self.strict else self.search.shares.get(self.node.place.site, 1.0)
        for family in self._candidates() if families is None else families:
            if not tried.issuperset(family.tensors):
                tried.update(family.tensors if family.likely else ())
                self._try(family)
                if self._covered is not None and self._covered.mean() >= enough:
                    return Partners(tuple(self.passing), searched=tuple(self.searched))
        return self._with_best_doubt()

    def _is_a_mask(self) -> bool:
        """Or all zeros. Either is found in many places, and is judged where it is applied."""
        if self.values.size > _SMALL:
            return False
        return bool(((self.values == 0) | (self.values <= MASKED)).all())

    def _candidates(self) -> Iterator[Family]:
        search, site = self.search, self.node.place.site
        known, later = search.cuts.get(site, {}), []
        for family in search.families(self.node):
            theirs = self.program.site(family.tensors[0])
            if theirs in known:
                yield Family(family.tensors)
            elif search.strikes[site, theirs] < _STRIKES:
                if known:
                    later.append(family)
                else:
                    yield family
        yield from later
        if not self.program.has_dataflow or search.strikes[site, None] < _STRIKES:
            self.searched.append(None)
            yield from (Family([each]) for each in self.program.similar(self.magnitudes))

    def _try(self, family: Family) -> None:
        site = self.program.site(family.tensors[0])
        self.searched.append(site)
        apart = self.program.apart(family.tensors[0], self.magnitudes, self.scales)
        far = _FAR if self.program.has_dataflow or self.strict else _ROUGHLY
        if not (family.likely or apart < (_CLOSELY if self.others else _ROUGHLY)):
            return
        arrays = dict(itertools.chain(*(self.program.arrays(t).items() for t in family.tensors)))
        likeliest = self.search.cuts.get(self.node.place.site, {}).get(site)
        masked = max(row.largest for row in family.tensors[0].rows) >= -MASKED
        layout = find_layout(
            self.values,
            self.shape,
            arrays,
            likeliest,
            thorough=family.likely and (masked or not apart > far),
        )
        if layout is None:
            return
        if layout.unlikeness < _HOPELESS:
            gathered = self.gathered(layout)
            pair = self._judged[id(layout)] = self._pair(gathered)
            if pair.verdict.ok:
                self._add(pair)
                return
        self.others.append(layout)

    def _add(self, pair: Pair) -> None:
        covered = self._coverage(pair.layout)
        if self._covered is None or (covered & ~self._covered).any():
            self._covered = covered if self._covered is None else covered | self._covered
            self.passing.append(pair)

    def _coverage(self, layout: Layout) -> Array:
        if layout.share == 1:
            return np.ones(1, bool)
        covered = np.zeros(self.tensor.numel(), bool)
        for piece in layout.pieces:
            layout.ours(covered, piece)[piece.ours] = True
        return covered

    def _with_best_doubt(self) -> Partners:
        def evidence(layout: Layout) -> float:
            # To two digits, so that of two tensors with the same values the earlier is taken.
            return -round(layout.share * math.log(layout.unlikeness + 1e-7), 1)

        found = Partners(tuple(self.passing), searched=tuple(self.searched))
        for layout in sorted(self.others, key=evidence, reverse=True):
            adds = self._covered is None or (self._coverage(layout) & ~self._covered).any()
            if adds and self._may_be_wrong(layout):
                gathered = self.gathered(layout)
                pair = self._judged.get(id(layout)) or self._pair(gathered)
                if pair.verdict.ok:
                    return replace(found, passing=(*self.passing, pair))
                rescaled = None if self.passing else self._rescaled(gathered, pair)
                return replace(
                    found, passing=(rescaled,) if rescaled else found.passing, doubt=pair
                )
        return found

    def _may_be_wrong(self, layout: Layout) -> bool:
        """Whether the likeness is evidence of a fault, and has no plainer reason."""
        tensor = layout.tensors[-1]
        if self.node.is_leaf:
            return True
        if self.strict:
            return not is_stored(tensor) and not self._only_leads_here(tensor)
        # A sum is much like its own larger term.
        earlier = (each for node in self.node.upstream for each in _held(node)[:1])
        precedes = any(tensor.id < each.id and not is_stored(each) for each in earlier)
        return not (precedes and self.program.has_dataflow) and not self.search.is_claimed(layout)

    def _only_leads_here(self, tensor: CapturedTensor) -> bool:
        """A result may be much like its own operand, which is at fault only if it is last."""
        behind = self.program.behind
        pairs = (pair for each in self.node.upstream for pair in each.partners.passing)
        right = {behind(each) for pair in pairs if pair.scale == 1 for each in pair.layout.tensors}
        return behind(tensor) in right and behind(tensor) not in self.program.last

    def gathered(self, layout: Layout) -> Gathered:
        return Gathered(layout, self.program, self.shape, masks=not self.strict)

    def _pair(self, gathered: Gathered) -> Pair:
        if self.node.is_leaf and gathered.equals(self.values):
            same = Verdict(status=VerdictStatus.PASS, elements=self.values.size, summary="equal")
            return Pair(gathered.layout, same)
        gathered.hide_masked(self.expected)
        scale = 1.0
        if len(self.scales) > 1:
            scale = nearest_scale(gathered.gain(self.expected), self.scales)
        return self._judge(gathered, scale)

    def _judge(self, gathered: Gathered, scale: float) -> Pair:
        pair = judged(gathered, self.budget(gathered), self.search.limits(gathered.dtype), scale)
        narrower = gathered.dtype.itemsize < self.tensor.dtype.itemsize
        return replace(pair, narrower=narrower)

    def _rescaled(self, gathered: Gathered, pair: Pair) -> Pair | None:
        """A program may scale its loss, or apply a factor earlier or later than the reference."""
        tight = gathered.layout.unlikeness < 2 * ALIKE and pair.verdict.elements >= FEW
        if self.strict or not tight or not pair.difference > GROSS:
            return None
        gathered.hide_masked(self.expected)
        gain = gathered.gain(self.expected)
        if not 0 < gain < math.inf or round_scale(gain) == pair.scale:
            return None
        rescaled = self._judge(gathered, round_scale(gain))
        return rescaled if rescaled.verdict.ok else None

    def budget(self, gathered: Gathered) -> Budget:
        """An op is held to the precision that the program gives it, if that is the lower."""
        dtype = gathered.dtype
        if self.node.is_leaf:
            tensor = gathered.layout.tensors[0]
            return allowances.as_stored(
                self.trace.budget(self.tensor), tensor, self.search.limits(dtype)
            )
        if dtype.itemsize >= self.tensor.dtype.itemsize:
            dtype = self.tensor.dtype
        if dtype not in self._budgets:
            narrow = dtype != self.tensor.dtype
            self._budgets[dtype] = (
                self._narrowed(dtype) if narrow else self.trace.budget(self.tensor)
            )
        budget, tensor = self._budgets[dtype], gathered.layout.tensors[0]
        given = budget, gathered.layout, self.program, self.search.limits(dtype)
        if tensor.origin.op == "gelu" and self.node.place.op != "gelu":
            return allowances.with_own_gelu(*given)
        if allowances.is_sum(tensor.origin.op) and self._adds_to_an_unpaired_sum():
            return allowances.in_another_order(*given)
        return budget

    def _adds_to_an_unpaired_sum(self) -> bool:
        unpaired = (each.place.op for each in self.node.parents if not each.partners.anchors)
        adds = any(allowances.is_sum(op) or op == "addmm" for op in unpaired)
        return allowances.is_sum(self.node.place.op) and adds

    def _narrowed(self, dtype: torch.dtype) -> Budget:
        step, trace = self.node.step, self.trace
        again = step is not None and not step.moves and not step.in_place
        inputs = [x for x in step.inputs if x.numel() <= _SMALL] if step and again else []
        outputs = step.outputs if step and again else (self.tensor,)
        restores = [trace.saved(tensor) for tensor in itertools.chain(inputs, outputs)]
        for operand in inputs:
            trace.may_round(operand, dtype)
        if step and again:
            step.redo(dtype)
        else:
            trace.may_round(self.tensor, dtype)
        budget = trace.budget(self.tensor)
        for restore in reversed(restores):
            restore()
        return allowances.with_underflow(budget, FORMATS[dtype], self.search.limits(dtype))
