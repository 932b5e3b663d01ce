from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any, Iterable

import numpy as np
import popxl

from ipuverify._device.emulator.unimplemented import missing

from .named_tensors import NamedTensorData, NamedTensors
from .streams import InputStreams, OutputStreams

_INFO, _DATALOADER = "session_info.json", "dataloader.bin"


def _folder(name: str) -> Path:
    if str(name).startswith("wandb://"):
        raise NotImplementedError("the emulator does not implement checkpoints on wandb")
    return Path(name).expanduser().resolve()


def _report_missing(found: Iterable[str], wanted: Iterable[str], method: str) -> None:
    unmatched = sorted(set(found) ^ set(wanted))
    if unmatched and method != "none":
        message = f"Only one of the session and the state given to it has {unmatched}"
        if method == "error":
            raise ValueError(message)
        logging.warning(message)


class TaskSession(popxl.Session):
    """A session that knows its streams and its weights by name."""

    wandb_histogram = missing("popxl_addons.TaskSession.wandb_histogram")
    wandb_variable_histograms = missing("popxl_addons.TaskSession.wandb_variable_histograms")
    dataloader: Any = None

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        state: NamedTensors,
        max_checkpoints: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.inputs, self.outputs = (
            given if isinstance(given, kind) else kind.from_streams(given)
            for given, kind in ((inputs, InputStreams), (outputs, OutputStreams))
        )
        self.state = state
        self.session_state: dict[str, Any] = {"steps": 0}
        self._max_checkpoints = max_checkpoints
        self._checkpoints: dict[Path, list[Path]] = {}  # the files of each, oldest first

    def add_session_state_info(self, info: dict[str, Any]) -> None:
        self.session_state.update(info)

    def get_named_tensors_data(self) -> NamedTensorData:
        return NamedTensorData.from_dict(self.state.map(self.get_tensor_data).to_dict())

    def load_from_session(self, src: TaskSession, report_missing: str = "none") -> None:
        _report_missing(src.state.keys_flat(), self.state.keys_flat(), report_missing)
        self.write_variables_data(self.state.to_mapping(src.get_named_tensors_data()))

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Beyond `max_checkpoints`, the files that this session saved longest ago are removed."""
        folder = _folder(checkpoint_dir)
        (folder / "model").mkdir(parents=True, exist_ok=True)
        files = [folder / _INFO]
        files[0].write_text(json.dumps(self.session_state))
        for name, data in self.get_named_tensors_data().to_dict().items():
            files.append(folder / "model" / f"{name}.npz")
            arrays: Any = {name: data}
            np.savez(files[-1], **arrays)
        if self.dataloader:
            files.append(folder / _DATALOADER)
            self.dataloader.save(str(files[-1]))
        self._checkpoints.pop(folder, None)
        self._checkpoints[folder] = files
        for old in list(self._checkpoints)[: -max(self._max_checkpoints, 1)]:
            for file in self._checkpoints.pop(old):
                file.unlink(missing_ok=True)

    def load_checkpoint(
        self, checkpoint_dir: str, report_missing: str = "warn", skip_memmap: bool = False
    ) -> None:
        folder, variables = _folder(checkpoint_dir), self.state.to_dict()
        files = {path.stem: path for path in folder.glob("model/*.npz")}
        _report_missing(files, variables, report_missing)
        weights = {}
        for name in files.keys() & variables.keys():
            with np.load(files[name], allow_pickle=False) as archive:
                weights[variables[name]] = archive[name]
        self.write_variables_data(weights)
        if self.dataloader:
            self.dataloader.resume(filename=str(folder / _DATALOADER))
        info = folder / _INFO
        state = json.loads(info.read_text()) if info.exists() else {"steps": 0}
        _report_missing(state, self.session_state, report_missing)
        self.session_state = state

    def run(self, inputs: Any = None, downcast_inputs: bool = True) -> Any:
        self.session_state["steps"] += 1
        return super().run(inputs, downcast_inputs)
