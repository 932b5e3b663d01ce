"""Names the op behind each pair that fails, and behind each result that is not found."""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from ipuverify._budget import Verdict, VerdictStatus
from ipuverify._budget.formats import HALF
from ipuverify._device.emulator.capturing.tensors import CapturedTensor, TensorRole
from ipuverify._diagnosis.locate.answer import Fault, Kind, Paired
from ipuverify._diagnosis.locate.gathering import GROSS
from ipuverify._diagnosis.locate.layouts import ALIKE, MASKED
from ipuverify._diagnosis.locate.nodes import Node, Ruling
from ipuverify._diagnosis.locate.pairs import Pair
from ipuverify._diagnosis.locate.program import CapturedProgram, contents, is_real, is_stored
from ipuverify._diagnosis.locate.results import Fate, ReferenceResult
from ipuverify._diagnosis.locate.searching import Search

# Where both sides have unpaired ops before a pair that fails, the first of the program's is blamed.
# This few are one op that is spelt out, such as a product and its sum over the shards.
_SPELT_OUT = 2
# A pair vouches for at most this many tensors before it. After more, it may be a coincidence.
_VOUCHED = 48
_KINDS = {
    TensorRole.VARIABLE: Kind.VARIABLE,
    TensorRole.CONSTANT: Kind.CONSTANT,
    TensorRole.INPUT: Kind.INPUT,
}
_UNEXPLAINED = Verdict(
    status=VerdictStatus.FAIL,
    checks={"found": math.inf},
    summary="the reference has nothing like these values, nor like the results that follow",
)


def paired(
    program: CapturedProgram, tensor: CapturedTensor, node: Node, verdict: Verdict
) -> Paired:
    origin, peak = tensor.origin, max(row.largest for row in tensor.rows)
    return Paired(
        name=origin.name,
        source=str(origin.source) if origin.source else None,
        module=node.place.module,
        verdict=verdict,
        kind=_KINDS.get(origin.role, Kind.OP) if program.has_dataflow else Kind.TENSOR,
        op=f"the gradient of {origin.op}" if origin.gradient else origin.op,
        path="" if is_stored(tensor) else origin.module,
        reference_op=f"an operand of {node.place.op}" if node.is_leaf else node.place.op,
        reference_source=node.place.source,
        headroom=HALF.largest / peak if tensor.dtype == "float16" and peak else None,
    )


class Blame:
    def __init__(self, search: Search, nodes: list[Node]) -> None:
        self.search, self.program, self.nodes = search, search.program, nodes
        self.good: dict[CapturedTensor, tuple[Node, Pair]] = {}
        self.explained: set[CapturedTensor] = set()
        for node in nodes:
            for pair in node.partners.anchors:
                self.explained.update(pair.layout.tensors)
                if pair.verdict.ok:
                    self.good.update(dict.fromkeys(pair.layout.tensors, (node, pair)))
        # What is computed again, as for a backward pass, has been judged if it has the same bytes.
        firsts = {contents(tensor): found for tensor, found in self.good.items()}
        again = {t: firsts[contents(t)] for t in self.program.computed if contents(t) in firsts}
        self.good = again | self.good
        self.explained.update(again)
        # What a later pair vouches for, though it has no pair of its own.
        chains = map(self.unexplained, self.good)
        self._vouched = {each for chain in chains if len(chain) <= _VOUCHED for each in chain}
        sites = (set(map(self.program.site, each)) for each in (self._vouched, self.explained))
        self._never_paired = set.difference(*sites)
        self._found: dict[CapturedTensor, tuple[int, Fault]] = {}

    def faults(self, endings: Iterable[ReferenceResult]) -> list[Fault]:
        """In the program's order, which a dump may not have, and with repeats folded."""
        for node in self.nodes:
            if node.partners.fault:
                self._from_pair(node, node.partners.fault)
        for ending in endings:
            self._from_ending(ending)
        folded: dict[Hashable, Fault] = {}
        for tensor, (_, fault) in sorted(self._found.items(), key=lambda each: each[1][0]):
            one_line = tensor.origin.source and not is_stored(tensor)
            key = (fault.source, fault.op) if one_line else self.program.site(tensor)
            first = folded.setdefault(key, fault)
            if first is not fault:
                folded[key] = replace(first, repeats=(*first.repeats, fault))
        return list(folded.values())

    def _from_ending(self, ending: ReferenceResult) -> None:
        node, doubt = ending.node, ending.node.partners.doubt
        if ending.spoilt:
            spoilt = ending.spoilt
            chain = self.unexplained(spoilt.tensor)
            culprit = (
                next(filter(self.program.computes, chain), None) or chain[-1 - (len(chain) > 1)]
            )
            self._add(culprit, node, spoilt.verdict, spoilt.pair)
        elif self.program.recording.incomplete:
            return  # The result's true partner may be among the tensors that were not kept.
        elif ending.fate is Fate.WRONG and doubt:
            self._from_pair(node, doubt)
        elif ending.fate is Fate.MISSING:
            if earlier := self._suspect(node):
                self._from_pair(*earlier)
            elif lost := self._first_lost(node):
                self._add_unpaired(lost, node, _UNEXPLAINED)

    def _from_pair(self, node: Node, pair: Pair) -> None:
        node, pair = self._suspect(node, pair) or (node, pair)
        flowing = (each for each in node.upstream if not each.is_leaf)
        since = min((each.partners.anchors[0].tensor.id for each in flowing), default=-1)
        computed = [
            each
            for each in self.unexplained(pair.tensor)
            if self.program.computes(each) and each not in self._vouched
            if each.id > since and self._follows_a_pair(each)
        ]
        # An op that has no partner in the layers that are right is no suspect for lacking one.
        suspects = (each for each in computed if self.program.site(each) not in self._never_paired)
        spelt_out = not node.gap or (len(computed) <= _SPELT_OUT and pair.difference < GROSS)
        culprit = pair.tensor if spelt_out else next(suspects, pair.tensor)
        partial = pair.astray or (pair.tensor.origin.op == "matmul" and pair.difference > GROSS)
        if partial and "group" not in pair.tensor.origin.attributes:
            # Partial sums are meant to differ, until the collective that should add them.
            users = next(self.program.after([pair.tensor], 1))
            culprit = next((each for each in users if "group" in each.origin.attributes), culprit)
        if (
            pair.difference > GROSS / 4
            and not pair.astray
            and (shuffled := self._first_shuffled(node))
        ):
            seen = paired(self.program, pair.tensor, node, pair.verdict).title
            looks = ("a permutation: the right values in the wrong places",)
            self._add(*shuffled, pair.verdict, replace(pair, looks=looks), seen)
        elif culprit is pair.tensor and not self._strays(culprit, node):
            self._add(culprit, node, pair.verdict, pair)
        else:
            self._add_unpaired(culprit, node, pair.verdict, pair)

    def _first_shuffled(self, node: Node) -> tuple[CapturedTensor, Node] | None:
        """Heads in another order pass as a layout, until a product meets the right order."""
        first = next((each for each in node.stretch() if each.upstream and not each.moves), node)
        if not first.place.op.endswith("mm"):
            return None
        found, flowing = None, list(first.upstream)
        if sum(map(self._is_shuffled, flowing)) > 1:
            return None  # both operands may be in one order, and a right one
        while shuffled := [each for each in flowing if self._is_shuffled(each)]:
            found = shuffled[0].partners.passing[0].tensor, shuffled[0]
            flowing = list(shuffled[0].upstream)
        return found

    def _is_shuffled(self, node: Node) -> bool:
        pairs = node.partners.passing
        if not pairs or not pairs[0].layout.shuffled or not self.program.has_dataflow:
            return False
        origin = pairs[0].tensor.origin
        return origin.role is not TensorRole.CONSTANT and not origin.exact

    def _suspect(self, node: Node, pair: Pair | None = None) -> tuple[Node, Pair] | None:
        """An earlier pair that fails, though the reference could not go on from it."""
        start = next((each for each in node.upstream if _is_scaled(each)), None)
        only_scaled = pair and pair.scale == 1 and pair.layout.unlikeness < 2 * ALIKE
        if start and only_scaled and not node.partners.fault:
            while not start.partners.rescaled:
                start = next(filter(_is_scaled, start.upstream))
            assert start.partners.doubt is not None
            return start, start.partners.doubt
        before = set(self.unexplained(pair.tensor)) if pair else None
        for each in node.stretch():
            doubt, ruling = each.partners.doubt, each.partners.ruling
            if doubt is None or self.search.is_claimed(doubt.layout, but=each):
                continue
            plain = not doubt.layout.cut.fine and not is_stored(doubt.tensor) and not each.gap
            standing = ruling is Ruling.SUSPECT or (ruling is Ruling.UNPROVEN and plain)
            if standing and (before is None or doubt.tensor in before):
                return each, doubt
        return None

    def unexplained(self, tensor: CapturedTensor) -> list[CapturedTensor]:
        """It and all that it comes from since the last pairs, in order."""
        found, pending = {tensor}, [tensor]
        while pending:
            for operand in self.program.operands(pending.pop()):
                if operand not in found and operand not in self.explained:
                    found.add(operand)
                    pending.append(operand)
        return sorted(found, key=lambda each: each.id)

    def _follows_a_pair(self, tensor: CapturedTensor) -> bool:
        """Unlike a mask or a table that the program works out on the side."""
        operands = (op for each in self.unexplained(tensor) for op in self.program.operands(each))
        return any(each in self.explained for each in operands)

    def _first_lost(self, node: Node) -> CapturedTensor | None:
        """The first op after the last pairs from which the program never comes back to a pair."""
        program = self.program
        recovers: set[CapturedTensor] = set()
        matters = set(program.results or program.tensors)
        for tensor in reversed(program.tensors):
            if tensor in recovers or tensor in self.explained:
                recovers.update(program.operands(tensor))
            if tensor in matters:
                matters.update(program.operands(tensor))
        latest = [each for each in node.upstream if not each.is_leaf][:1] or node.upstream
        pairs = (pair for each in latest for pair in each.partners.anchors)
        starts = [tensor for pair in pairs for tensor in pair.layout.tensors]
        later = program.after(starts, len(program.tensors)) if starts else [program.computed]
        lost = (
            tensor
            for level in later
            for tensor in level
            if tensor in matters and tensor not in recovers and tensor not in self.explained
        )
        return min(lost, key=lambda each: each.id, default=None)

    def _strays(self, tensor: CapturedTensor, node: Node) -> list[CapturedTensor]:
        """The variables that it reads, which are like none of the reference's though one lacks."""
        lacking = any(each.is_leaf and not each.partners.doubt for each in node.stretch())
        if not lacking or not self.program.has_dataflow:
            return []
        chain = filter(self.program.computes, self.unexplained(tensor))
        return [
            stored
            for each in chain
            for stored in self.program.stored_for(each)
            if stored.origin.role is TensorRole.VARIABLE and stored not in self.explained
            if math.prod(stored.shape) > 1 and max(row.largest for row in stored.rows) < -MASKED
        ]

    def _add_unpaired(
        self, culprit: CapturedTensor, node: Node, verdict: Verdict, pair: Pair | None = None
    ) -> None:
        stretch = node.stretch()
        good = self._last_good(self.unexplained(culprit))
        before = self.good[good][0] if good else None
        steps = [each for each in stretch if each.upstream and not each.moves]
        first = next((each for each in steps if before in each.upstream), [*steps, node][0])
        if strays := self._strays(culprit, node):
            culprit, first = strays[0], next(each for each in stretch if each.is_leaf)
        seen = paired(self.program, pair.tensor, node, verdict).title if pair else None
        self._add(culprit, first, verdict, pair, seen)

    def _add(
        self,
        culprit: CapturedTensor,
        node: Node,
        verdict: Verdict,
        pair: Pair | None,
        seen_at: str | None = None,
    ) -> None:
        if culprit.origin.role is TensorRole.RESULT and culprit.origin.inputs:
            culprit = self.program.operands(culprit)[0]
        chain = self.unexplained(culprit)
        own = paired(self.program, culprit, node, verdict)
        lines = (str(each.origin.source) for each in chain if each.origin.source and is_real(each))
        good = self._last_good(chain)
        callers = culprit.origin.sources[1:]
        fault = Fault(
            **vars(own),
            replicas=pair.replicas if pair else (),
            looks=pair.looks if pair else (),
            last_good=self._passed(good) if good else None,
            between=tuple(line for line in dict.fromkeys(lines) if line != own.source),
            reads=tuple(dict.fromkeys(self._numbers(chain))),
            caller=str(callers[0]) if callers and own.kind is Kind.CONSTANT else None,
            seen_at=seen_at,
        )
        order = culprit.id if self.program.has_dataflow else node.number
        self._found.setdefault(culprit, (order, fault))

    def _last_good(self, chain: list[CapturedTensor]) -> CapturedTensor | None:
        operands = (operand for each in chain for operand in self.program.operands(each))
        good = (each for each in operands if each in self.good and not is_stored(each))
        return max(good, key=lambda each: each.id, default=None)

    def _passed(self, tensor: CapturedTensor) -> Paired:
        node, pair = self.good[tensor]
        return paired(self.program, tensor, node, pair.verdict)

    def _numbers(self, chain: list[CapturedTensor]) -> Iterator[float]:
        for tensor in chain:
            scalar = is_real(tensor) and math.prod(tensor.shape) == 1
            if scalar and tensor.origin.role is TensorRole.CONSTANT:
                yield float(self.program.recording.row(tensor, 0).item())


def _is_scaled(node: Node) -> bool:
    return any(pair.scale != 1 for pair in node.partners.anchors)
