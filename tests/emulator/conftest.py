"""These tests are popxl programs, so the emulator takes the SDK's place before they are read."""

import numpy as np
import pytest

from ipuverify._device import emulator

emulator.activate()


@pytest.fixture(autouse=True)
def natural_order():
    emulator.set_seed(None)
    yield
    emulator.set_seed(None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def run():
    """`run(build, *arrays)` gives what `build` returns. Arrays lead with a replica axis."""
    import popxl
    import popxl_addons as addons
    from popxl_addons.patterns import apply_pre_alias_patterns

    def run(build, *arrays, device="ipu_hw", seed=None, **options):
        count = len(arrays[0])
        ir = popxl.Ir(replication=count)
        for name, value in options.items():
            setattr(ir._pb_ir.getSessionOptions(), name, value)
        with ir.main_graph, popxl.in_sequence():
            feeds = [popxl.h2d_stream(x.shape[1:], popxl.dtype.as_dtype(x)) for x in arrays]
            built = build(*map(popxl.ops.host_load, feeds))
            several = isinstance(built, (tuple, list))
            stores = [addons.host_store(t) for t in (built if several else [built])]
        apply_pre_alias_patterns(ir)
        emulator.set_seed(seed)
        with popxl.Session(ir, device) as session:
            got = session.run(
                {s: x if count > 1 else x[0] for s, x in zip(feeds, arrays, strict=True)}
            )
        outputs = [got[stream].reshape(count, *stream.shape) for stream in stores]
        return outputs if several else outputs[0]

    return run
