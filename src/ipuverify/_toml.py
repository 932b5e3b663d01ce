"""Reads a TOML file as people really save it."""

import re
import tomllib
from os import PathLike
from typing import Any

from bs4 import UnicodeDammit

from ipuverify._errors import UsageError

LARGEST = 1 << 20
# Text pasted from a web page or a chat has these where it had spaces.
_WIDE_SPACE = re.compile("[\u00a0\u2007\u202f]")


def read_toml(path: str | PathLike[str]) -> dict[str, Any]:
    """Takes UTF-8 with or without a BOM, UTF-16 and Windows-1252, with any line ending."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > LARGEST:
        raise UsageError(f"{path} is larger than the limit of 1 MB")
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup
    text = re.sub("\r\n?", "\n", _WIDE_SPACE.sub(" ", text or "")).rstrip("\x1a")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip() if place else ""
        quoted = f": {line[:80]!r}" if line else ""
        raise UsageError(f"{path} is not valid TOML: {error}{quoted}") from None
