from __future__ import annotations

from typing import Any

import popxl

from ipuverify._emulator.unimplemented import missing

from .named_tensors import NamedTensorData, NamedTensors
from .streams import InputStreams, OutputStreams


class TaskSession(popxl.Session):
    """A session that knows its streams and its weights by name."""

    save_checkpoint = missing("popxl_addons.TaskSession.save_checkpoint")
    load_checkpoint = missing("popxl_addons.TaskSession.load_checkpoint")
    wandb_histogram = missing("popxl_addons.TaskSession.wandb_histogram")
    wandb_variable_histograms = missing("popxl_addons.TaskSession.wandb_variable_histograms")
    dataloader = None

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

    def add_session_state_info(self, info: dict[str, Any]) -> None:
        self.session_state.update(info)

    def get_named_tensors_data(self) -> NamedTensorData:
        return NamedTensorData.from_dict(self.state.map(self.get_tensor_data).to_dict())

    def load_from_session(self, src: TaskSession, report_missing: str = "none") -> None:
        unmatched = set(src.state.keys_flat()) ^ set(self.state.keys_flat())
        if unmatched and report_missing == "error":
            raise ValueError(f"Only one of the sessions has {sorted(unmatched)}")
        self.write_variables_data(self.state.to_mapping(src.get_named_tensors_data()))

    def run(self, inputs: Any = None, downcast_inputs: bool = True) -> Any:
        self.session_state["steps"] += 1
        return super().run(inputs, downcast_inputs)
