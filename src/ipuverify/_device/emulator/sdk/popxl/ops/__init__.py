"""popxl's ops. Each checks its arguments and records entries of the emulator's op table."""

# ruff: noqa: F403
from ipuverify._device.emulator import provide_submodules as _provide_submodules

from . import collectives as collectives
from . import utils as utils
from . import var_updates as var_updates
from ._arithmetic import *
from ._calls import *
from ._losses import *
from ._random import *
from ._transfers import *
from ._views import *

# The stars also brought what those modules import.
for _name, _value in list(globals().items()):
    _home = getattr(_value, "__module__", None) or getattr(_value, "__name__", "")
    if _name[0] != "_" and not _home.startswith((f"{__name__}._", f"{__name__}.{_name}")):
        del globals()[_name]


_provide_submodules(__name__, "call")
