"""A failure as one file: safetensors, with the case in its metadata as JSON."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec
import safetensors
import safetensors.torch
import torch

from ipuverify._budget import Limits
from ipuverify._engine.check import Check
from ipuverify._engine.outcome import Outcome
from ipuverify._errors import UsageError, require_choice
from ipuverify._layers import find_layer
from ipuverify._spec.case import Case, Row, rows_of
from ipuverify._spec.names import TARGETS

FORMAT = 1
# Beyond this, drawn operands are left to be drawn again from their seed, and results left out.
MOST_BYTES = 1 << 20

Tensors = dict[str, torch.Tensor]


class _Header(msgspec.Struct):
    """`by_column` names the operands that were stored column by column."""

    op: str
    source: str
    frontend: str
    dtype: str
    partials: str
    target: str
    params: dict[str, Any]
    distribution: str
    seed: int
    rounding: str
    limits: dict[str, Annotated[float, msgspec.Meta(ge=0)] | None]
    engine: str
    message: str
    diagnosis: list[str]
    operands_crc: int
    by_column: list[str]


@dataclass(frozen=True)
class SavedFailure:
    """`operands` is None where they are to be drawn. `results` are what the target gave."""

    row: Row
    case: Case
    limits: Limits
    operands: Tensors | None
    operands_crc: int
    results: Tensors
    engine: str
    message: str
    diagnosis: list[str]


def checksum(tensors: Mapping[str, torch.Tensor], text: str = "") -> int:
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(_dense(tensor).view(-1).view(torch.uint8).numpy().data, crc)
    return crc


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors takes neither strides nor shared memory."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def _small(tensors: Mapping[str, torch.Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors.values()) <= MOST_BYTES


def results_of(outcome: Outcome) -> Tensors:
    return {each.name: each.copies for each in outcome.comparisons}


def encode(check: Check, outcome: Outcome, diagnosis: list[str]) -> bytes:
    operands = check.tensors if check.given or _small(check.tensors) else {}
    results = results_of(outcome)
    tensors = {f"operand/{name}": _dense(tensor) for name, tensor in operands.items()}
    if _small(results):
        tensors |= {f"result/{name}": _dense(tensor) for name, tensor in results.items()}
    header = _Header(
        *check.row.names(),
        **check.case.as_dict(),
        limits=check.limits.as_dict(),
        engine=check.target.introduce(),
        message=str(outcome),
        diagnosis=diagnosis,
        operands_crc=checksum(check.tensors),
        by_column=[n for n, t in operands.items() if t.ndim == 2 and not t.is_contiguous()],
    )
    text = json.dumps(msgspec.to_builtins(header))
    metadata = {"ipuverify": str(FORMAT), "failure": text, "crc": str(checksum(tensors, text))}
    return safetensors.torch.save(tensors, metadata)


def read(path: Path) -> SavedFailure:
    """A user's layer is defined by running the file that the failure names: see `find_layer`."""
    header, tensors = _contents(path)
    operands, results = (
        {name.removeprefix(kind): t for name, t in tensors.items() if name.startswith(kind)}
        for kind in ("operand/", "result/")
    )
    for name, tensor in operands.items():
        if name in header.by_column and tensor.ndim == 2:
            operands[name] = tensor.T.contiguous().T
    try:
        require_choice("its target", header.target, TARGETS)
        case = Case(header.params, header.distribution, header.seed, header.rounding)
        if case.distribution == "checkpoint" and not operands:
            raise UsageError("it is of a checkpoint, but has no tensors")
        layer = find_layer(header.op, header.source)
        row = Row(layer, header.frontend, header.dtype, header.partials, header.target)
        if row not in rows_of(row.layer, row.target):
            raise UsageError(f"the layer has no row {row.id}")
    except UsageError as error:
        raise UsageError(f"cannot replay {path}: {error}") from None
    names = [field.name for field in fields(Limits)]
    limits = Limits(**{n: x for n, x in header.limits.items() if n in names and x is not None})
    about = header.engine, header.message, header.diagnosis
    return SavedFailure(row, case, limits, operands or None, header.operands_crc, results, *about)


def _contents(path: Path) -> tuple[_Header, Tensors]:
    if not path.is_file():
        raise UsageError(f"{path} is not a file; a run keeps its failures under failures/")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("ipuverify")
            if version is None:
                raise UsageError(f"{path} is not a failure file of ipuverify")
            if version != str(FORMAT):
                raise UsageError(
                    f"{path} has format {version[:20]!r}, and this version reads format {FORMAT}; "
                    "upgrade ipuverify"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError:
        raise UsageError(f"{path} is damaged, or is not a failure file") from None
    text = metadata.get("failure", "")
    if metadata.get("crc") != str(checksum(tensors, text)):
        raise UsageError(f"{path} is damaged: its checksum does not match")
    try:
        return msgspec.convert(json.loads(text), _Header), tensors
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None
