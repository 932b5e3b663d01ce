"""From an ONNX model to an executable."""

from __future__ import annotations

from typing import Any, Sequence

from ipuverify._device.emulator import SdkError
from ipuverify._device.emulator.onnx_graph import Model, SessionChoices


class CompilerOptions:
    """The options that the emulator acts on. The others steer the compiler, and are only kept."""

    def __init__(self) -> None:
        self.num_ipus = 1
        self.ipu_version = ""
        self.batches_per_step = 1
        self.partials_type = "half"


class _Executable:
    def __init__(self, model: Model, outputs: Sequence[str], ipus: int) -> None:
        self._model, self._outputs, self._ipus = model, list(outputs), ipus
        self._inputs = model.inputs_for(outputs)


class Compiler:
    @staticmethod
    def compile(
        model: Any, outputs: Sequence[str], options: CompilerOptions | None = None
    ) -> _Executable:
        """`model` is a ModelProto, its bytes or the name of its file."""
        options = options or CompilerOptions()
        if options.batches_per_step != 1:
            raise SdkError("batches_per_step other than 1 is not emulated")
        serialised = model.SerializeToString() if hasattr(model, "SerializeToString") else model
        checked = Model(serialised, SessionChoices(options.partials_type))
        return _Executable(checked, outputs, options.num_ipus)
