"""Host data and devices."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import popart

from ipuverify._device.emulator import SdkError, fp8

from . import dtypes
from .fp8_utils import host_pow2scale_cast_to_fp8

downcast_np_dtypes = {np.dtype(f"{kind}8"): np.dtype(f"{kind}4") for kind in "iuf"}


def _check_memmap(x: np.memmap, dtype: dtypes.dtype | None) -> None:
    start = "When passing a memory-mapped NumPy array,"
    if dtype is not None and dtype.as_numpy() != x.dtype:
        raise ValueError(f"{start} the `dtype` parameter must be None or the array's own")
    if not (x.flags.c_contiguous and x.flags.aligned):
        raise ValueError(f"{start} it must already be in C-ordered and aligned form.")
    if x.dtype in downcast_np_dtypes:
        raise ValueError(
            f"{start} the dtype {dtype} is not supported, as it requires downcasting from {x.dtype}"
        )


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """A C-ordered array. Without a dtype, 64-bit types silently become 32-bit."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        x = x.detach().numpy()
    wanted = None if dtype is None else dtype.as_numpy()
    if wanted not in fp8.FORMATS and (log2_scale is not None or nan_on_overflow is not None):
        name = "nan_on_overflow" if log2_scale is None else "log2scale"
        raise RuntimeError(f"Non-default value for '{name}' is not supported except for float8")
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return x.copy() if copy else x
    if wanted in fp8.FORMATS:
        x = np.asarray(x)
        if x.dtype != wanted:
            if x.dtype.kind != "f":
                raise TypeError(f"Type {x.dtype} is not supported for float8 tensors.")
            strict = nan_on_overflow is None or nan_on_overflow
            return host_pow2scale_cast_to_fp8(x, dtype, log2_scale or 0, strict)
    elif wanted is None:
        x = np.asarray(x)
        wanted = downcast_np_dtypes.get(x.dtype) if downcast else None
    elif wanted.kind in "iu":
        x = np.asarray(x)  # so that -1 wraps, as under the SDK's numpy 1. numpy 2 would refuse it
    return np.array(x, wanted, order="C") if copy else np.asarray(x, wanted, order="C")


def _hardware(count: int) -> list[popart.DeviceInfo]:
    devices = popart.DeviceManager().enumerateDevices(numIpus=count)
    if not devices:
        raise RuntimeError(f"Failed to acquire device with {count} IPUs: there are too few.")
    return devices


def _to_device_info(device_type: str, num_ipus: int = 1) -> popart.DeviceInfo:
    manager = popart.DeviceManager()
    if device_type == "cpu":
        if num_ipus > 1:
            raise ValueError(f"For a cpu device, multiple devices ({num_ipus}) are not supported.")
        return manager.createCpuDevice()
    if device_type == "ipu_model":
        return manager.createIpuModelDevice({"numIPUs": num_ipus})
    if device_type == "ipu_hw":
        return manager.createOfflineIpuFromDeviceInfo(_hardware(num_ipus)[0])
    try:
        return manager.createOfflineIpuFromSystemString(device_type, num_ipus)
    except SdkError:
        raise ValueError(
            f"Incorrect device type provided: {device_type}, must be one of: `ipu_hw`, "
            "`ipu_model`, `cpu`"
        ) from None


def _acquire(count: int) -> popart.DeviceInfo:
    """The SDK would wait. Only this process holds emulated devices, so none would come free."""
    for device in _hardware(count):
        if device.attach():
            return device
    raise RuntimeError("Reached timeout waiting for an available device.")
