"""What the page shows of a run beside its rows: a command's own sections, or its parts."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ipuverify._record.entries import CaseEntry, Chart, Figures, Section, Table
from ipuverify._record.run import Run
from ipuverify._words import percent, rounded_up, small_percent


def sections_of(run: Run) -> list[Section]:
    if run.sections or not run.parts:
        return run.sections
    return [_by_layer(run.start.model or "The model", run.parts)]


def _by_layer(model: str, parts: Sequence[CaseEntry]) -> Section:
    used = Chart(
        caption="Error against its budget. Above the line, a part fails",
        x_label="layer",
        y_label="share of the budget",
        series=_along(parts, lambda figures: figures.used),
        limit=1,
    )
    headroom = Chart(
        caption="Float16 headroom. At the line, it overflows",
        x_label="layer",
        y_label="65504 / largest value",
        series=_along(parts, lambda figures: figures.headroom),
        logarithmic=True,
        limit=1,
    )
    header = ["Part", "Result", "Budget used", "Sharpness", "Largest error", "Headroom"]
    table = Table(caption="Each part", header=header, rows=list(map(_cells, parts)), left=2)
    return Section(title=f"{model}, by layer", charts=[used, headroom], tables=[table])


def _along(
    parts: Sequence[CaseEntry], figure: Callable[[Figures], float | None]
) -> dict[str, list[tuple[float, float]]]:
    """What is in no layer, such as the final norm, is drawn after the last."""
    final = 1 + max(case.layer or 0 for case in parts)
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for case in parts:
        if (value := figure(case.figures or Figures())) is not None:
            series[case.part or ""].append((final if case.layer is None else case.layer, value))
    return series


def _cells(case: CaseEntry) -> list[str]:
    figures = case.figures or Figures()
    errors = percent(figures.used), small_percent(figures.sharpness), rounded_up(figures.max_abs)
    headroom = "" if figures.headroom is None else f"{figures.headroom:,.1f}x"
    return [case.test, case.status.value, *errors, headroom]
