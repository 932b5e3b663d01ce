"""Verifies a checkpoint part by part, and tabulates the result by layer."""

import argparse
import contextlib
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ipuverify._budget import Tolerances, Verdict, VerdictStatus
from ipuverify._diagnosis.failure import explain, failure_text
from ipuverify._engine import memory
from ipuverify._engine.check import Check
from ipuverify._errors import ExitStatus, UsageError
from ipuverify._jobs.checkpoint import (
    Part,
    load_model,
    model_bytes,
    read_config,
    tokenize,
    visit_parts,
)
from ipuverify._layers.mlp import GATED_MLP
from ipuverify._layers.norms import RMS_NORM
from ipuverify._plugin.options import RUNS
from ipuverify._record.attempt import Entry, attempt, context, describe
from ipuverify._record.writer import RecordWriter, new_folder
from ipuverify._report.tally import table
from ipuverify._spec.case import Case, Row, rows_of
from ipuverify._spec.layer import Layer
from ipuverify._targets import open_target

# One IPU-POD64.
MOST_SHARDS = 64
# A failure file of a checkpoint holds its weights, so only the first few are kept.
MOST_SAVED = 3


def verify_model(args: argparse.Namespace) -> int:
    mlp = _row(GATED_MLP, args, args.partials)
    norm = _row(RMS_NORM, args, "float32")
    tolerances = Tolerances.load(args.ipuverify_tolerances)
    config = read_config(args.name)
    if args.shards > MOST_SHARDS:
        raise UsageError(f"--shards is {args.shards}; the limit is {MOST_SHARDS}")
    if config.intermediate_size % args.shards:
        raise UsageError(
            f"{args.shards} shards do not divide the MLP's width of {config.intermediate_size}"
        )
    tokens = tokenize(args.name, config, args.prompt)
    sizes = {"shards": args.shards, "tokens": tokens.numel(), "hidden": config.hidden_size}
    own = {mlp: {"intermediate": config.intermediate_size}, norm: {"eps": config.rms_norm_eps}}
    seed, count = args.ipuverify_seed or 0, 3 * config.num_hidden_layers + 1
    entries: list[Entry] = []

    def verify(part: Part) -> None:
        row = mlp if part.name == "mlp" else norm
        label = part.name if part.layer is None else f"layer {part.layer} {part.name}"
        _show_progress(f"[{len(entries) + 1}/{count}] {label}", lasting=row is mlp)
        given = {name: t.to(getattr(torch, args.dtype)) for name, t in part.tensors.items()}
        case = Case(sizes | own[row], "checkpoint", seed)
        check = Check(row, case, target, row.limits(tolerances), given)
        overflow = _overflow(part, args.dtype)
        entry, outcome = (
            (describe(check, label) | overflow, None) if overflow else attempt(check, label)
        )
        entry |= {"layer": part.layer, "part": part.name}
        if outcome and outcome.status != "pass":
            saved = sum(each["status"] != "pass" for each in entries)
            explain(check, outcome, entry, save=saved < MOST_SAVED)
        record.add(*context(row, target, check.limits), entry)
        entry.pop("replay_file", None)
        entries.append(entry)

    with contextlib.closing(open_target(args.target, args)) as target:
        largest = Check(mlp, Case(sizes | own[mlp]), target, mlp.limits(tolerances))
        memory.require(model_bytes(config) + largest.memory(), args.name)
        model = load_model(args.name)
        folder = args.ipuverify_out or new_folder(Path(RUNS))
        start = {"command": "model", "model": args.name, "seed": seed, "tests": count}
        record = RecordWriter(folder, reports=args.ipuverify_reports, **start)
        try:
            visit_parts(model, tokens, verify)
        except KeyboardInterrupt:
            record.finish(ExitStatus.INTERRUPTED, complete=False)
            print(*record.summary(table=False), sep="\n")
            raise
    _show_progress("", lasting=False)
    status = record.tally.status()
    unverified = [entry for entry in entries if entry["status"] != "pass"]
    if unverified and status == ExitStatus.VERIFIED:
        # The command promises every layer, so one that overflows or is left out is no success.
        judged = any(entry["status"] != "skipped" for entry in unverified)
        status = ExitStatus.MISMATCH if judged else ExitStatus.DEVICE
    record.finish(status)
    layers = config.num_hidden_layers
    good = layers - len({entry["layer"] for entry in unverified} - {None})
    print(f"{args.name}: {mlp.id}, {args.shards} shards, {tokens.numel()} tokens")
    print(*_by_layer(entries), sep="\n")
    for entry in unverified:
        print(f"{entry['test']}, {entry['status']}: {failure_text(entry)}")
    print(f"{good} of {layers} layers verified", *record.summary(table=False), sep="\n")
    return status


def _overflow(part: Part, dtype: str) -> Entry | None:
    """An operand that does not fit would be infinite for the graph and the reference alike."""
    limit = torch.finfo(getattr(torch, dtype)).max
    for name, tensor in part.tensors.items():
        peak = float(tensor.abs().max())
        if not peak <= limit:
            message = f"overflow: {name} reaches {peak:.6g}, and {dtype} ends at {limit:.6g}"
            figures = Verdict(status=VerdictStatus.OVERFLOW, headroom=limit / peak).figures()
            return {"status": "overflow", "message": message, "comparisons": 0, "figures": figures}
    return None


def _row(layer: Layer, args: argparse.Namespace, partials: str) -> Row:
    for row in rows_of(layer, args.target):
        wanted = args.frontend or row.frontend, args.dtype, partials
        if (row.frontend, row.dtype, row.partials) == wanted:
            return row
    if args.dtype == "bfloat16" and args.target != "torch":
        raise UsageError("an IPU has no bfloat16; use float16, or --target torch")
    if args.frontend and args.target == "torch":
        raise UsageError(f"the torch target does not run {args.frontend} graphs")
    raise UsageError("half partials need --dtype float16, and a target other than torch")


def _show_progress(text: str, *, lasting: bool) -> None:
    """A terminal gets one changing line, and a log a line for each layer."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif lasting:
        print(text, file=sys.stderr, flush=True)


def _by_layer(entries: list[Entry]) -> list[str]:
    layers: dict[Any, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        layers[entry["layer"]][entry["part"].replace("final", "input")] = entry
    parts = ("input norm", "mlp norm", "mlp")
    rows = [
        ["final" if layer is None else str(layer)]
        + [cell for part in parts for cell in _cells(found.get(part))]
        for layer, found in layers.items()
    ]
    header = ["layer", *(cell for part in parts for cell in (part, "headroom"))]
    legend = "each part: error as a share of its budget; headroom: 65504 / largest float16 value"
    return [*table(header, rows), legend]


def _cells(entry: Entry | None) -> tuple[str, str]:
    if entry is None:
        return "", ""
    figures = entry.get("figures", {})
    used = f"{figures['used']:.0%}" if entry["status"] == "pass" else entry["status"].upper()
    headroom = figures.get("headroom")
    return used, "-" if headroom is None else f"{headroom:,.1f}x"
