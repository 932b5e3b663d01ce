"""The one of PopRT's utilities that PopTransformer uses."""

from __future__ import annotations

import numpy as np

from ipuverify._device.emulator import SdkError, fp8

_FORMATS = {"F143": fp8.F143, "F152": fp8.F152}


def convert_float_to_uint8(array: np.ndarray, fp8_format: str, scale: int, /) -> np.ndarray:
    """The fp8 codes of `array / 2**scale`. Its source is closed: overflow is taken to clamp."""
    if fp8_format not in _FORMATS:
        raise SdkError(f"the format is {fp8_format!r}, but must be F143 or F152")
    return fp8.encode(array * 2.0**-scale, _FORMATS[fp8_format], nan_on_overflow=False)
