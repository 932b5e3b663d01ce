"""Draws the answer from all that the pairs have shown."""

from collections.abc import Iterator
from dataclasses import replace

from ipuverify._budget import VerdictStatus
from ipuverify._budget.options import Options
from ipuverify._device.emulator.capturing.tensors import CapturedTensor
from ipuverify._diagnosis.locate.answer import Located, Paired
from ipuverify._diagnosis.locate.blaming import Blame, paired
from ipuverify._diagnosis.locate.nodes import Node
from ipuverify._diagnosis.locate.pairs import Pair
from ipuverify._diagnosis.locate.program import CapturedProgram, is_stored
from ipuverify._diagnosis.locate.results import Fate, ReferenceResult
from ipuverify._diagnosis.locate.searching import Search

_DATA_PARALLEL = (
    "each data-parallel group has its own loss, so the gradients are not judged; use one group"
)


def conclude(
    search: Search, nodes: list[Node], endings: list[ReferenceResult], options: Options
) -> Located:
    program = search.program
    if program.recording.incomplete:
        nodes = _within_reach(nodes)
    unjudged: tuple[str, ...] = ()
    if loss := _loss_of_each_group(program, nodes):
        nodes, unjudged = nodes[: loss.number], (_DATA_PARALLEL,)
        endings = [replace(each, fate=Fate.MISSING) for each in endings]
    blame = Blame(search, nodes)
    faults = blame.faults(() if unjudged else endings)
    missing = tuple(each.name for each in endings if each.fate is Fate.MISSING)
    statuses = [VerdictStatus.PASS, *(fault.verdict.status for fault in faults)]
    if missing or not endings or program.recording.incomplete:
        statuses.append(VerdictStatus.INCONCLUSIVE)
    pairs: dict[CapturedTensor, Paired] = {}
    for node in nodes:
        for pair in node.partners.anchors:
            if pair.tensor not in pairs or not pair.verdict.ok:
                pairs[pair.tensor] = paired(program, pair.tensor, node, pair.verdict)
    gap, end = (
        _longest_gap(program, blame) if program.has_dataflow else _longest_in_reference(nodes)
    )
    return Located(
        status=max(statuses, key=list(VerdictStatus).index),
        faults=tuple(faults),
        pairs=tuple(pairs.values()),
        missing=missing,
        notes=(*unjudged, *_parts(endings), *_notes(search, nodes)),
        ops=len(program.computed),
        paired_ops=sum(map(program.computes, blame.explained)),
        weights=sum(map(is_stored, blame.explained)),
        longest_gap=gap,
        gap_end=pairs.get(end) if gap and end else None,
        replicas=max((run.replicas for run in program.recording.runs), default=1),
        options=options,
        emulated=program.has_dataflow,
        incomplete=program.recording.incomplete,
    )


def _within_reach(nodes: list[Node]) -> list[Node]:
    """Up to the one whose partner was made last. Past a capture's end, any pair is a false one."""
    made = [
        max((pair.tensor.id for pair in node.partners.anchors if not node.is_leaf), default=-1)
        for node in nodes
    ]
    return nodes[: made.index(max(made)) + 1]


def _loss_of_each_group(program: CapturedProgram, nodes: list[Node]) -> Node | None:
    """From there on, a group's own values cannot be told from wrong copies of the whole batch's."""
    if not any(each.origin.gradient for each in program.computed):
        return None
    return next((n for n in nodes if n.partners.doubt and n.partners.doubt.averages), None)


def _longest_gap(program: CapturedProgram, blame: Blame) -> tuple[int, CapturedTensor | None]:
    """The longest chain of unpaired ops that ends at a pair, and that pair's tensor."""
    lengths: dict[CapturedTensor, int] = {}
    firsts = {pair.tensor for node in blame.nodes for pair in node.partners.anchors}
    longest: tuple[int, CapturedTensor | None] = 0, None
    for tensor in program.tensors:
        before = max((lengths[each] for each in program.operands(tensor)), default=0)
        if tensor in firsts and before > longest[0]:
            longest = before, tensor
        lengths[tensor] = 0 if tensor in blame.explained else before + program.computes(tensor)
    return longest


def _longest_in_reference(nodes: list[Node]) -> tuple[int, CapturedTensor | None]:
    anchored = [node for node in nodes if node.partners.anchors and not node.is_leaf]
    if not anchored:
        return 0, None
    node = max(anchored, key=lambda each: each.gap)
    return node.gap, node.partners.anchors[0].tensor


def _parts(endings: list[ReferenceResult]) -> Iterator[str]:
    for ending in endings:
        if ending.fate is Fate.FOUND_IN_PART:
            share = ending.node.partners.share
            yield f"the program has only {share:.0%} of the rows of the result{ending.name}"


def _notes(search: Search, nodes: list[Node]) -> Iterator[str]:
    """Each kind of note once, for the first place that it fits."""
    found: dict[str, list[str]] = {}
    for node in nodes:
        for pair, words in _remarks(node):
            title = paired(search.program, pair.tensor, node, pair.verdict).title
            found.setdefault(words, []).append(title)
    for words, titles in found.items():
        others = len(set(titles)) - 1
        yield f"{titles[0]} {words}" + (f" (and {others} more)" if others else "")


def _remarks(node: Node) -> Iterator[tuple[Pair, str]]:
    partners = node.partners
    for pair in partners.passing if partners.fault is None else ():
        if partners.rescaled:
            yield pair, f"is {pair.scale:.4g} times the reference's, which later ops allow for"
        elif node.is_leaf and pair.difference:
            yield pair, "differs from the reference's by rounding; the program's values were used"
        elif (
            pair.narrower
            and not node.is_leaf
            and node.place.op != "_to_copy"
            and not is_stored(pair.tensor)
        ):
            yield pair, f"is {pair.tensor.dtype} where the reference has more bits"
