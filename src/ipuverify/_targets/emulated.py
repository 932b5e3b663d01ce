"""The `emulator` target: SDK code, run in this process on the CPU emulator."""

import warnings

import ipuverify
from ipuverify._device import emulator
from ipuverify._device.worker.program import Compiled, Program, compile_program
from ipuverify._targets.base import Identity, Results, Tensors, to_arrays, to_tensors
from ipuverify._targets.in_process import InProcessTarget
from ipuverify._targets.settings import Settings


class EmulatorTarget(InProcessTarget):
    def __init__(self, settings: Settings | None = None) -> None:
        super().__init__(settings)
        emulator.activate()
        self._compiled: Compiled | None = None

    def describe(self) -> Identity:
        versions = {"ipuverify": ipuverify.__version__}
        return Identity("CPU emulator", emulated=True, versions=versions)

    def _run(self, program: Program, inputs: Tensors, weights: Tensors, seed: int) -> Results:
        emulator.set_seed(abs(seed))
        try:
            with warnings.catch_warnings():
                # Whether a known defect spoils the numbers is for the comparison to say.
                warnings.simplefilter("ignore", emulator.KnownDefectWarning)
                if self._compiled is None or self._compiled.program != program:
                    self._release()
                    self._compiled = compile_program(program)
                outputs, changed = self._compiled.run(to_arrays(inputs), to_arrays(weights))
        finally:
            emulator.set_seed(None)
        return to_tensors(outputs), changed

    def close(self) -> None:
        super().close()
        self._release()

    def _release(self) -> None:
        compiled, self._compiled = self._compiled, None
        if compiled is not None:
            compiled.close()
