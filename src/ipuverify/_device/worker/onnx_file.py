"""Compiles and runs a user's own ONNX model, as it stands."""

from __future__ import annotations

import os
import tempfile

import numpy as np

from ipuverify._device.worker import onnx_program
from ipuverify._device.worker.onnx_program import PopARTRoute, PopRTRoute
from ipuverify._device.worker.program import Arrays, Compiled, Program

# In bytes. Shape inference does not read external data, so what may be a shape stays inside.
_LARGEST_EMBEDDED = 1024


class OnnxFile(Compiled):
    """`params` has the serialised `model` and its `op_types`.

    The model's initializers come apart from it, as weights, since a serialised model cannot
    pass 2 GB. They are compiled in, so that what depends on them alone is folded as usual.
    """

    def __init__(self, program: Program, device: str = "ipu_hw") -> None:
        super().__init__(program)
        onnx_program.import_sdk()
        self._device = device
        self._route: PopRTRoute | PopARTRoute | None = None

    def load(self, weights: Arrays) -> None:
        self.close()
        program, device = self.program, self._device
        op_types, outputs = set(program.params["op_types"]), list(program.outputs)
        with tempfile.TemporaryDirectory(prefix="ipuverify-onnx-") as folder:
            model = self._with_weights(weights, os.path.join(folder, "weights"))
            with onnx_program.custom_ops(op_types, device):
                if onnx_program.fits_poprt(op_types, program, device):
                    self._route = PopRTRoute(model, outputs, program)
                else:
                    self._route = PopARTRoute(
                        model, outputs, program, device, constant_weights=True
                    )

    def _with_weights(self, weights: Arrays, path: str) -> bytes:
        import onnx

        from ipuverify._device.onnx_protos import store_externally

        model = onnx.load_from_string(self.program.params["model"])
        with open(path, "wb") as file:
            for tensor in model.graph.initializer:
                data = weights[tensor.name].tobytes()
                if len(data) > _LARGEST_EMBEDDED:
                    store_externally(tensor, data, file)
                else:
                    tensor.raw_data = data
        return model.SerializeToString()

    def step(self, inputs: Arrays) -> tuple[Arrays, list[str]]:
        assert self._route is not None
        got = self._route.run({name: np.array(x[0, ...], order="C") for name, x in inputs.items()})
        return {name: x[None] for name, x in got.items()}, []

    def close(self) -> None:
        route, self._route = self._route, None
        if route is not None:
            route.close()
