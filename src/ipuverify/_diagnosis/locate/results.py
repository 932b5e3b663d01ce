"""Looks for the reference's results. Without them, pairs that pass prove nothing of the whole."""

import enum
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ipuverify._budget import Verdict, VerdictStatus, judge, severity
from ipuverify._budget.observing import Trace
from ipuverify._device.emulator.capturing.tensors import CapturedTensor
from ipuverify._diagnosis.locate.anchoring import Anchors
from ipuverify._diagnosis.locate.layouts import ALIKE
from ipuverify._diagnosis.locate.nodes import Node, Partners, Ruling
from ipuverify._diagnosis.locate.pairs import Pair
from ipuverify._diagnosis.locate.program import CapturedProgram, is_real, magnitudes_of
from ipuverify._diagnosis.locate.searching import Family, Search
from ipuverify._diagnosis.symptoms import FEW

# How many ops a program may apply to a result before it is something else.
_AFTERWARDS = 2


class Fate(enum.Enum):
    FOUND = enum.auto()
    FOUND_IN_PART = enum.auto()  # whole rows of it, as when only the last token's are computed
    WRONG = enum.auto()
    MISSING = enum.auto()


@dataclass(frozen=True)
class Spoilt:
    """A tensor that the program gives the host in the place of a result that it had right."""

    tensor: CapturedTensor
    verdict: Verdict
    pair: Pair | None = None


@dataclass(frozen=True)
class ReferenceResult:
    """What became of one result."""

    name: str
    node: Node
    fate: Fate
    spoilt: Spoilt | None = None


def check_result(name: str, node: Node, anchors: Anchors, trace: Trace) -> ReferenceResult:
    assert node.tensor is not None
    search = anchors.search
    if not node.tensor.numel():
        return ReferenceResult(name, node, Fate.MISSING)
    if not node.tensor.is_floating_point():
        return _check_integers(name, node, search, trace)
    sources = _sources(node.parents[0]) if node.parents else None
    fate = Fate.FOUND
    if sources is None:
        node.partners = search.partners(node, trace, _anywhere(node, search, trace))
        fate, sources = _fate(node), list(node.partners.passing)
    if fate is Fate.WRONG:
        anchors.describe(node, trace)
        node.partners = replace(node.partners, ruling=Ruling.UNPROVEN)
    if fate in (Fate.WRONG, Fate.MISSING):
        return ReferenceResult(name, node, fate)
    return ReferenceResult(name, node, fate, _spoilt(node, sources, anchors, trace))


def _sources(node: Node) -> list[Pair] | None:
    """The pairs that vouch for all of a node's values at their face value, if there are such."""
    pairs = node.partners.anchors
    if pairs:
        whole = node.partners.share == 1 or any(pair.layout.share == 1 for pair in pairs)
        in_place = any(parent.place.op == "copy" for parent in (node, *node.parents))
        plain = all(pair.scale == 1 for pair in pairs)
        return list(pairs) if whole and plain and not in_place else None
    found = [_sources(parent) for parent in node.parents] if node.moves else []
    if not found or None in found:
        return None
    return [pair for each in found for pair in each or ()]


def _anywhere(node: Node, search: Search, trace: Trace) -> Iterator[Family]:
    assert node.tensor is not None
    magnitudes = magnitudes_of(trace.value(node.tensor))
    for each in node.upstream:
        yield from (Family([*pair.layout.tensors]) for pair in each.partners.anchors)
    yield from (Family(each.tensors) for each in search.families(node))
    yield from (Family([each]) for each in search.program.similar(magnitudes))
    program = search.program
    yield from search.grouped(filter(is_real, [*program.last, *program.sent]))


def _fate(node: Node) -> Fate:
    assert node.tensor is not None
    partners = node.partners
    if partners.share == 1:
        return Fate.FOUND
    if partners.doubt:
        return Fate.WRONG
    covered = np.zeros(node.tensor.numel(), bool)
    for pair in partners.passing:
        for piece in pair.layout.pieces:
            pair.layout.ours(covered, piece)[piece.ours] = True
    rows = covered.reshape(-1, node.tensor.shape[-1] if node.tensor.ndim else 1)
    whole_rows = rows.any() and (rows.all(1) == rows.any(1)).all()
    return Fate.FOUND_IN_PART if whole_rows else Fate.MISSING


def _spoilt(node: Node, sources: list[Pair], anchors: Anchors, trace: Trace) -> Spoilt | None:
    """Follows a result from where it was computed to where the host gets it."""
    assert node.tensor is not None
    search, program = anchors.search, anchors.search.program
    tensors = [tensor for pair in sources for tensor in pair.layout.tensors]
    derived = {*tensors, *itertools.chain(*program.after(tensors, _AFTERWARDS))}
    sent = [
        each
        for each in program.results
        if each.origin.op == "host_store" and is_real(each) and program.behind(each) in derived
    ]
    if not sent or any(each.rows == tensor.rows for each in sent for tensor in tensors):
        return None
    in_order = all(pair.layout.in_order for pair in sources)
    probe, found = replace(node), []
    # A few values, such as a loss, cannot show whether they are wrong or are something else.
    few = node.tensor.numel() < FEW
    for each in sent:
        probe.partners = search.partners(probe, trace, [Family([each])])
        alike = each.shape[-1:] == node.tensor.shape[-1:]
        moved = program.behind(each) in tensors
        if probe.partners.doubt and (moved or probe.partners.doubt.layout.unlikeness < 2 * ALIKE):
            anchors.describe(probe, trace)
        elif alike and _has_nan(program, each) and not any(_has_nan(program, t) for t in tensors):
            return Spoilt(each, _failure("what the host gets has NaN, and the result has none"))
        elif probe.partners.passing and (not alike or _keeps_order(probe.partners, in_order)):
            return None
        elif not (alike and moved) and not (few and math.prod(each.shape) == node.tensor.numel()):
            continue
        found.append(_spoilt_as(each, probe.partners))
    return next(iter(found), None)


def _has_nan(program: CapturedProgram, tensor: CapturedTensor) -> bool:
    return any(np.isnan(array).any() for array in program.arrays(tensor).values())


def _keeps_order(partners: Partners, was_in_order: bool) -> bool:
    return not was_in_order or all(pair.layout.in_order for pair in partners.passing)


def _spoilt_as(tensor: CapturedTensor, partners: Partners) -> Spoilt:
    if partners.doubt:
        return Spoilt(tensor, partners.doubt.verdict, partners.doubt)
    words = "holds other values than the result"
    if partners.passing:
        words = "has the result's values in the wrong places"
    return Spoilt(tensor, _failure(f"what the host gets {words}"))


def _failure(summary: str) -> Verdict:
    return Verdict(status=VerdictStatus.FAIL, checks={"exact": math.inf}, summary=summary)


def _check_integers(name: str, node: Node, search: Search, trace: Trace) -> ReferenceResult:
    """Tokens have no pattern to know them by, so each result of the right size is judged."""
    assert node.tensor is not None
    budget, limits = trace.budget(node.tensor), search.limits(node.tensor.dtype)
    judged = []
    for tensor, copies in _integer_results(search.program, node.tensor.numel()):
        actual = torch.from_numpy(copies).to(budget.dtype).reshape(-1, *node.tensor.shape)
        judged.append((max((judge(each, budget, limits) for each in actual), key=severity), tensor))
    if not judged:
        return ReferenceResult(name, node, Fate.MISSING)
    verdict, tensor = min(judged, key=lambda each: severity(each[0]))
    return ReferenceResult(name, node, Fate.FOUND, None if verdict.ok else Spoilt(tensor, verdict))


def _integer_results(
    program: CapturedProgram, size: int
) -> Iterator[tuple[CapturedTensor, np.ndarray]]:
    """Each alone, and those of all runs of one op joined. Arrays are [copies, elements]."""
    results = program.results if program.has_dataflow else program.tensors
    runs: dict[object, list[np.ndarray]] = {}
    for tensor in results:
        if tensor.dtype.startswith(("int", "uint", "bool")):
            arrays = list(program.arrays(tensor).values())
            earlier = runs.setdefault(program.site(tensor), [])
            earlier.append(np.stack([arrays[row] for row in tensor.row_of]).astype(np.int64))
            joined = np.stack(earlier, -1).reshape(len(earlier[0]), -1)
            shards = np.concatenate(arrays).astype(np.int64)[None]
            options = (earlier[-1], joined, shards)
            yield from ((tensor, each) for each in options if each.shape[1] == size)
