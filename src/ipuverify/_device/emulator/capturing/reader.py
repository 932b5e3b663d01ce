"""Reading a capture. The index is read once, and an array each time that it is asked for."""

from __future__ import annotations

import itertools
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Sequence

import numpy as np

from ipuverify._errors import UsageError

from .folder import arrays_file, checked_header, index_file, stored_dtype
from .tensors import CapturedRun, CapturedTensor


@dataclass
class _Index:
    tensors: list[CapturedTensor] = field(default_factory=list)
    runs: list[CapturedRun] = field(default_factory=list)
    incomplete: str | None = None

    def read(self, file: Path, part: int) -> None:
        first_id, running = len(self.tensors), False
        with file.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n"):  # its process was killed
                    running = True
                    break
                content = json.loads(line)
                if "run" in content:
                    if running:
                        self.incomplete = "a run did not finish"
                    self.runs.append(CapturedRun(**content["run"]))
                    running = True
                elif "end" in content:
                    running = False
                elif "stopped" in content:
                    self.incomplete = content["stopped"]
                    return
                else:
                    place = {"id": len(self.tensors), "run": len(self.runs) - 1, "part": part}
                    self.tensors.append(
                        CapturedTensor.from_json(content, first_id=first_id, **place)
                    )
        if running or not file.stat().st_size:
            self.incomplete = "a run did not finish"


class Capture:
    """Every tensor that a program made on the emulator, in the order of their making."""

    ordered = True

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        checked_header(self.folder)
        self._growing = False  # True inside the block that writes it
        self._read = _Index()
        self._read_at: list[int] | None = None  # the sizes of the index's files when it was read

    def _index_files(self) -> list[Path]:
        files = (index_file(self.folder, part) for part in itertools.count())
        return list(itertools.takewhile(Path.exists, files))

    @property
    def _index(self) -> _Index:
        if self._growing or self._read_at is None:
            self._catch_up()
        return self._read

    def _catch_up(self) -> None:
        files = self._index_files()
        sizes = [file.stat().st_size for file in files]
        if sizes == self._read_at:
            return
        index = _Index()
        for part, file in enumerate(files):
            try:
                index.read(file, part)
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise UsageError(f"{file} is damaged: {error}") from None
        self._read, self._read_at = index, sizes

    @property
    def tensors(self) -> Sequence[CapturedTensor]:
        """By id."""
        return self._index.tensors

    @property
    def runs(self) -> Sequence[CapturedRun]:
        return self._index.runs

    @property
    def incomplete(self) -> str | None:
        """Why some of the program's tensors are missing, if any are."""
        return self._index.incomplete

    def row(self, tensor: CapturedTensor, number: int) -> np.ndarray:
        """The values of `tensor.rows[number]`."""
        file, size = arrays_file(self.folder, tensor.part), math.prod(tensor.shape)
        try:
            flat = np.fromfile(
                file, stored_dtype(tensor.dtype), size, offset=tensor.rows[number].offset
            )
            return flat.reshape(tensor.shape)
        except (OSError, ValueError, TypeError):
            raise UsageError(f"{file} is damaged: it lacks {tensor.origin.name}") from None

    def array(self, tensor: CapturedTensor) -> np.ndarray:
        """The values on every replica, with the replicas first."""
        rows = [self.row(tensor, number) for number in range(len(tensor.rows))]
        return np.stack([rows[number] for number in tensor.row_of])

    def __repr__(self) -> str:
        return f"Capture({str(self.folder)!r})"
