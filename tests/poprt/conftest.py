import numpy as np
import pytest

from ipuverify._device import emulator
from ipuverify._device.graphs.poprt.builder import Graph


@pytest.fixture(autouse=True)
def emulated_sdk():
    emulator.activate()


@pytest.fixture
def run():
    """Runs `build(graph, *inputs)` in a PopART session, with these of its options."""

    def run(build, *arrays, replicas=1, **settings):
        import popart

        graph = Graph(replicas)
        fed = {
            graph.input(f"in{i}", x.shape[replicas > 1 :], x.dtype): np.asarray(x, order="C")
            for i, x in enumerate(arrays)
        }
        y = build(graph, *fed)
        options = popart.SessionOptions()
        options.enableReplicatedGraphs, options.replicatedGraphCount = True, replicas
        for name, value in settings.items():
            setattr(options, name, value)
        with popart.DeviceManager().acquireAvailableDevice(8) as device:
            model, flow = graph.model([y]).SerializeToString(), popart.DataFlow(1, [y])
            session = popart.InferenceSession(model, flow, device, userOptions=options)
            session.prepareDevice()
            anchors = session.initAnchorArrays()
            session.run(popart.PyStepIO(fed, anchors))
        assert anchors[y].shape[replicas > 1 :] == graph.shape(y)
        assert anchors[y].dtype == graph.dtype(y)
        return anchors[y]

    return run
