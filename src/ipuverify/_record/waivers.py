"""A user's known failures: they still run and are shown, but do not fail the run."""

import difflib
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from ipuverify._errors import UsageError
from ipuverify._record.reader import Entry
from ipuverify._targets import TARGETS

_REQUIRED, _OPTIONAL = ("case", "reason", "expires"), ("target", "sdk")


@dataclass(frozen=True)
class Waiver:
    """`case` is a pattern for a case's id or its test's name. It holds through `expires`."""

    case: str
    reason: str
    expires: date
    target: str | None = None
    sdk: str | None = None

    def applies(self, entry: Entry, sdk_version: str | None) -> bool:
        """Whether it is meant for the case's target and SDK. "3.4" covers 3.4.0, and not 3.40."""
        if self.target not in (None, entry["target"]):
            return False
        return self.sdk is None or (
            sdk_version is not None
            and any(fnmatchcase(sdk_version, self.sdk + rest) for rest in ("", "[.+-]*"))
        )

    def matches(self, entry: Entry) -> bool:
        # Test names hold brackets, so only * and ? are special.
        pattern = self.case.replace("[", "[[]")
        return fnmatchcase(entry["id"], pattern) or fnmatchcase(entry["test"], pattern)


@dataclass
class Waivers:
    waivers: list[Waiver] = field(default_factory=list)
    today: date = field(default_factory=lambda: datetime.now(UTC).date())
    _seen: Counter[tuple[Waiver, str]] = field(default_factory=Counter)

    @classmethod
    def load(cls, path: Path | None) -> Self:
        if path is None:
            return cls()
        from ipuverify._toml import read_toml

        document = _known_keys(read_toml(path), ("format", "waiver"), str(path))
        if str(document.get("format", 1)) != "1":
            raise UsageError(f"{path} has format {document['format']!r}; this ipuverify reads 1")
        tables = document.get("waiver", [])
        tables = tables if isinstance(tables, list) else [tables]
        return cls([_waiver(table, f"{path}, waiver {i}") for i, table in enumerate(tables, 1)])

    def reason(self, entry: Entry, sdk_version: str | None) -> str | None:
        """Why a failing case is waived, if it is."""
        for waiver in self.waivers:
            current = waiver.expires >= self.today
            if current and waiver.applies(entry, sdk_version) and waiver.matches(entry):
                return f"{waiver.reason} (until {waiver.expires})"
        return None

    def observe(self, entry: Entry, sdk_version: str | None) -> None:
        """Notes a case of the run, for `stale`."""
        for waiver in self.waivers:
            if waiver.applies(entry, sdk_version):
                self._seen[waiver, "applies"] += 1
                if waiver.matches(entry):
                    self._seen[waiver, "matches"] += 1
                    self._seen[waiver, entry["status"]] += 1

    def stale(self, *, whole: bool) -> list[str]:
        """Warnings. Only a run of the `whole` suite shows that a pattern matches nothing."""
        warnings, seen = [], self._seen
        for waiver in self.waivers:
            if waiver.expires < self.today:
                problem = f"expired on {waiver.expires} and no longer applies"
            elif seen[waiver, "pass"] and not seen[waiver, "waived"]:
                problem = (
                    f"is stale: no case that it matches failed ({seen[waiver, 'pass']} passed)"
                )
            elif whole and seen[waiver, "applies"] and not seen[waiver, "matches"]:
                problem = "is stale: it matches no case of this run"
            else:
                continue
            warnings.append(f"the waiver for {waiver.case!r} {problem}")
        return warnings


def _known_keys(table: Any, keys: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{where} is not a table; begin each waiver with [[waiver]]")
    values: dict[str, Any] = {}
    for name, value in table.items():
        key = name.strip().lower()
        if key not in keys:
            close = difflib.get_close_matches(key, keys, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(keys)}"
            raise UsageError(f"{where}: unknown key {name!r}; {hint}")
        if key in values:
            raise UsageError(f"{where}: {key!r} is given twice")
        values[key] = value.strip() if isinstance(value, str) else value
    return values


def _waiver(table: Any, where: str) -> Waiver:
    values = _known_keys(table, _REQUIRED + _OPTIONAL, where)
    for key in _REQUIRED:
        if values.get(key, "") == "":
            raise UsageError(f"{where} needs {key!r}")
    expires = _date(values.pop("expires"), where)
    for key, value in values.items():
        if not isinstance(value, str):
            raise UsageError(f"{where}: put the value of {key!r} in quotes")
    target = values.get("target", "").lower() or None
    if target not in (None, *TARGETS):
        raise UsageError(f"{where}: 'target' is {target!r}; use one of {', '.join(TARGETS)}")
    return Waiver(values["case"], values["reason"], expires, target, values.get("sdk") or None)


def _date(value: Any, where: str) -> date:
    try:
        return datetime.fromisoformat(str(value)).date()
    except ValueError:
        raise UsageError(f"{where}: 'expires' is {value!r}; write a date as 2027-01-31") from None
