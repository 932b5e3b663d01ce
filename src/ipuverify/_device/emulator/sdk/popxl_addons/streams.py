"""Streams by name or position."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import popxl


class _Streams:
    _create: Any

    def __init__(self, **streams: Any) -> None:
        """Each argument is a stream's shape and dtype."""
        self._streams = {name: self._create(*spec, name) for name, spec in streams.items()}

    @classmethod
    def from_streams(cls, streams: Iterable[Any]) -> Any:
        self = cls()
        self._streams.update((stream.tensor_id, stream) for stream in streams)
        return self

    def __getattr__(self, key: str) -> Any:
        streams = self.__dict__.get("_streams", {})
        return streams[key] if key in streams else getattr(streams, key)

    def __getitem__(self, key: Any) -> Any:
        return self._streams[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._streams.values())

    def __len__(self) -> int:
        return len(self._streams)


class InputStreams(_Streams):
    _create = staticmethod(popxl.h2d_stream)


class OutputStreams(_Streams):
    _create = staticmethod(popxl.d2h_stream)
