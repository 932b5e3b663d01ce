"""Writing a file so that a reader sees the old one or the new one, and never half of either."""

import re
import secrets
from pathlib import Path

from ipuverify._errors import UsageError


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def file_name(text: str) -> str:
    """Safe in any folder and any shell."""
    return re.sub(r"[^A-Za-z0-9_.=-]+", "_", text)[-150:].strip("._-") or "_"
