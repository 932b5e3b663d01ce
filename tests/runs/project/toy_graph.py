"""A graph that goes wrong in the way that the variable TOY names."""

import os
import signal
import time

import numpy as np
import popxl


def build(x):
    how = os.environ.get("TOY")
    if how == "lost":
        time.sleep(60)
    if how == "interrupted":
        signal.raise_signal(signal.SIGTERM)
    if how == "exit":
        os._exit(0)
    if how == "misused":
        return "no tensor"
    y = x * 0.3
    if how == "noisy":
        y = y * 1.1 - y * 0.1
    return y * 1.01 if how == "wrong" and x.dtype == popxl.float16 else y


def stages(x):
    return {"Y": x * 0.3}


def run(x):
    """As a test of a team's own would: two replicas, each with the whole of `x`."""
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        y = build(popxl.constant(x))
        stream = popxl.d2h_stream(y.shape, y.dtype)
        popxl.ops.host_store(stream, y)
    with popxl.Session(ir, "ipu_hw") as session:
        return np.array(session.run()[stream])
