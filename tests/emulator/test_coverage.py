"""What the emulator has and lacks, and that docs/emulator.md says so."""

import importlib
import sys
from pathlib import Path

import popart
import popxl
import popxl_addons
import pytest

from ipuverify._device.emulator import SDK_FOLDER, unimplemented

MANUAL = Path(__file__).parents[2] / "docs/emulator.md"
LEFT_OUT = [(m, name) for m, names in unimplemented.NAMES.items() for name in names.split()]


def public_modules():
    """Outer ones first, since they are where a name is usually imported from."""
    files = (
        p.relative_to(SDK_FOLDER).with_suffix("") for p in Path(SDK_FOLDER).glob("popxl*/**/*.py")
    )
    names = {".".join(path.parts).removesuffix(".__init__") for path in files}
    names = {name for name in names if "._" not in name} | {"popdist", *unimplemented.NAMES}
    return sorted(names, key=lambda name: (name.count("."), name))


def is_missing(value):
    return isinstance(value, unimplemented._Missing)


def is_offered(module, value):
    """A helper that a module merely imports is not one of its names."""
    home = getattr(value, "__module__", "")
    gathers = module.endswith(("collectives", "var_updates", "_TP"))
    exported = home == module or gathers or hasattr(sys.modules[module], "__path__")
    return exported and home.startswith(("popxl", "popdist"))


def table(missing):
    rows, seen = {}, set()
    for module in public_modules():
        for name, value in sorted(vars(importlib.import_module(module)).items()):
            key = name, is_missing(value) or id(value)
            if (
                name[0] == "_"
                or key in seen
                or not (is_missing(value) or is_offered(module, value))
            ):
                continue
            seen.add(key)
            if is_missing(value) == missing:
                rows.setdefault(module, []).append(name)
            elif missing and isinstance(value, type):
                members = [k for k, v in vars(value).items() if k[0] != "_" and is_missing(v)]
                rows.setdefault(module, []).extend(f"{name}.{member}" for member in members)
    lines = (f"| `{m}` | `{'` `'.join(names)}` |" for m, names in sorted(rows.items()) if names)
    return "\n".join(["| Module | Names |", "|---|---|", *lines])


@pytest.mark.parametrize("missing", [False, True], ids=["implemented", "left out"])
def test_the_manual_lists_every_name(missing):
    expected = table(missing)
    assert f"\n\n{expected}\n\n" in MANUAL.read_text(), f"{MANUAL} needs this table:\n{expected}"


def test_a_name_that_is_left_out_imports_and_raises_on_use():
    for module, name in LEFT_OUT:
        stand_in = getattr(importlib.import_module(module), name)
        with pytest.raises(NotImplementedError, match=f"does not implement {module}.{name}$"):
            stand_in()
        with pytest.raises(NotImplementedError, match=name):
            _ = stand_in.member


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: popxl.Ir().dot_checkpoint("final"), "dot_checkpoint"),
        (lambda: popxl.Ir().main_graph._pb_graph.getOps(), "_pb_graph"),
        (lambda: popxl.Ir()._pb_ir.getMainGraph(), "getMainGraph"),
        (lambda: popxl_addons.layers.Conv2D(1, 1), "Conv2D"),
        (lambda: popart.TrainingSession, "TrainingSession"),
    ],
)
def test_anything_else_that_is_missing_is_named(use, name):
    with pytest.raises((NotImplementedError, AttributeError), match=f"(?=.*emulator).*{name}"):
        use()
