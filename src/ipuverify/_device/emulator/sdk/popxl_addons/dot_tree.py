"""Nested names: `tree.up.weight`, `tree["up.weight"]`, `tree.layers[0]`."""

from __future__ import annotations

import re
from typing import Any, Callable, Generic, Iterable, Mapping, TypeVar

_Leaf = TypeVar("_Leaf")
_Tree = TypeVar("_Tree", bound="DotTree[Any]")


def sanitise(name: str) -> str:
    """`name` as an identifier."""
    name = re.sub(r"\W", "_", name)
    return f"_{name}" if name[:1].isdigit() else name


def to_mapping(key: DotTree[Any], value: DotTree[Any]) -> dict[Any, Any]:
    """Pair the leaves that have the same name in both trees."""
    values = value.to_dict()
    return {leaf: values[name] for name, leaf in key.to_dict().items() if name in values}


class DotTree(Generic[_Leaf]):
    def __init__(self, **kwargs: Any) -> None:
        self._map: dict[str, Any] = {}
        for key, value in kwargs.items():
            self.insert(key, value)

    def get(self, key: str | int) -> Any:
        if isinstance(key, int) and key < 0:
            key += 1 + max((int(k) for k in self._map if k.isnumeric()), default=-1)
        head, _, rest = str(key).partition(".")
        if head not in self._map or (rest and not isinstance(self._map[head], DotTree)):
            raise KeyError(f"Key does not exist: {key}. Available keys: {self.keys()}")
        return self._map[head].get(rest) if rest else self._map[head]

    __getitem__ = get

    def __getattr__(self, key: str) -> Any:
        known = self.__dict__.get("_map", {})
        if key not in known:
            raise AttributeError(f"No attribute '{key}'. Available keys: {list(known)}")
        return known[key]

    def __contains__(self, key: str | int) -> bool:
        try:
            self.get(key)
        except KeyError:
            return False
        return True

    def insert(self, key: str | int, value: Any, overwrite: bool = False) -> None:
        head, _, rest = str(key).partition(".")
        if head in self._map and not overwrite:
            raise ValueError(f"'{head}' already exists")
        if not (head.isnumeric() or head.isidentifier()):
            raise ValueError(f"'{head}' is not a valid python identifier")
        if rest:
            old = self._map.get(head)
            branch = old.copy() if isinstance(old, DotTree) else type(self)()
            branch.insert(rest, value, overwrite)
            value = branch
        self._map[head] = value

    def update(self, values: DotTree[_Leaf], overwrite: bool = False) -> None:
        for key, value in values.copy()._map.items():
            self.insert(key, value, overwrite)

    def pop(self, key: str) -> Any:
        parent, _, last = key.rpartition(".")
        return (self.get(parent) if parent else self)._map.pop(last)

    def copy(self: _Tree) -> _Tree:
        tree = type(self)()
        tree._map = {k: v.copy() if isinstance(v, DotTree) else v for k, v in self._map.items()}
        return tree

    def filter_keys(self: _Tree, keys: Iterable[str]) -> _Tree:
        keys = list(keys)
        if len(set(keys)) < len(keys):
            raise ValueError("`keys` cannot contain duplicate values.")
        tree = type(self)()
        for key in keys:
            tree.insert(key, self.get(key), overwrite=True)
        return tree

    def to_dict(self) -> dict[str, _Leaf]:
        """The leaves by dotted name."""
        leaves = {}
        for key, value in self._map.items():
            if isinstance(value, DotTree):
                leaves.update({f"{key}.{name}": leaf for name, leaf in value.to_dict().items()})
            else:
                leaves[key] = value
        return leaves

    @classmethod
    def from_dict(cls: type[_Tree], d: Mapping[Any, Any]) -> _Tree:
        root = cls()
        for name, value in d.items():
            *path, last = str(name).split(".")
            tree = root
            for key in path:
                if key not in tree._map:
                    tree.insert(key, cls())
                tree = tree._map[key]
            tree.insert(last, value)
        return root

    @classmethod
    def pack(cls: type[_Tree], keys: Iterable[str], values: Iterable[Any]) -> _Tree:
        return cls.from_dict(dict(zip(keys, values)))

    def unpack(self) -> Any:
        """The names in sorted order, and their leaves."""
        leaves = self.to_dict()
        names = tuple(sorted(leaves))
        return names, tuple(leaves[name] for name in names)

    def map(self: _Tree, fn: Callable[[Any], Any]) -> _Tree:
        return self.from_dict({name: fn(leaf) for name, leaf in self.to_dict().items()})

    def to_mapping(self, values: DotTree[Any]) -> dict[_Leaf, Any]:
        return to_mapping(self, values)

    def keys(self) -> list[str]:
        return list(self._map)

    def keys_flat(self) -> list[str]:
        return list(self.to_dict())

    def values(self) -> list[Any]:
        return list(self._map.values())

    def values_flat(self) -> list[_Leaf]:
        return list(self.to_dict().values())

    def len(self) -> int:
        return len(self._map)

    def len_flat(self) -> int:
        return len(self.to_dict())

    def _clear(self) -> None:
        """Remove the leaves. Branches stay, since sub-modules share them."""
        self._map = {k: v for k, v in self._map.items() if isinstance(v, DotTree)}
        for branch in self._map.values():
            branch._clear()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()})"
