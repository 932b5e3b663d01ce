"""Reads a TOML file as people really save it."""

import codecs
import tomllib
from os import PathLike
from typing import Any

from ipuverify._errors import UsageError

LARGEST = 1 << 20


def read_toml(path: str | PathLike[str]) -> dict[str, Any]:
    """Takes UTF-8 with or without a BOM, UTF-16 and Windows-1252, with any line ending."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > LARGEST:
        raise UsageError(f"{path} is larger than the limit of 1 MB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    try:
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
