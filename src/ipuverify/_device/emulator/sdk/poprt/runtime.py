"""Running an executable."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import popart

from ipuverify._device.emulator import SdkError
from ipuverify._device.emulator.ops import Spec

from .compiler import _Executable


class DeviceManager:
    def get_num_devices(self) -> int:
        return len(popart.DeviceManager().enumerateDevices())

    def ipu_hardware_version(self) -> str:
        devices = popart.DeviceManager().enumerateDevices()
        if not devices:
            raise SdkError("there is no IPU")
        return devices[0].ipuVersion


class RuntimeConfig:
    """Only kept: the emulated runner never feeds itself dummy data."""

    def __init__(self) -> None:
        self.timeout_ns = 10_000_000


class _Description:
    def __init__(self, name: str, spec: Spec) -> None:
        self.name, self.shape, self._dtype = name, list(spec.shape), spec.dtype

    def numpy_data_type(self) -> np.dtype:
        return self._dtype


class Runner:
    """It holds its device for as long as it lives."""

    def __init__(self, popef: _Executable, config: RuntimeConfig | None = None) -> None:
        if not isinstance(popef, _Executable):
            raise SdkError("the emulator runs what Compiler.compile returns, and no PopEF file")
        self._device = popart.DeviceManager().acquireAvailableDevice(popef._ipus)
        self._model, self._inputs, self._outputs = popef._model, popef._inputs, popef._outputs

    def get_execute_inputs(self) -> list[_Description]:
        return [_Description(name, self._model.specs[name]) for name in self._inputs]

    def get_execute_outputs(self) -> list[_Description]:
        return [_Description(name, self._model.specs[name]) for name in self._outputs]

    def execute(self, input: Mapping[str, np.ndarray], output: Mapping[str, np.ndarray]) -> None:
        """Fills the arrays of `output`."""
        self._check("inputs", input, self._inputs)
        self._check("outputs", output, self._outputs)
        results = self._model.run({name: x[None] for name, x in input.items()}, self._outputs)
        for name, result in zip(self._outputs, results):
            output[name][...] = result[0]

    def _check(self, role: str, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        if arrays.keys() != set(names):
            raise SdkError(f"the model's {role} are {sorted(names)}, not {sorted(arrays)}")
        for name, array in arrays.items():
            spec = self._model.specs[name]
            if (array.shape, array.dtype) != (spec.shape, spec.dtype):
                raise SdkError(
                    f"{name!r} takes {spec.dtype} of shape {spec.shape}, "
                    f"not {array.dtype} of shape {array.shape}"
                )
