"""popxl's ops. Each checks its arguments and records entries of the emulator's op table."""

# ruff: noqa: F403
from . import collectives as collectives
from . import utils as utils
from . import var_updates as var_updates
from ._arithmetic import *
from ._calls import *
from ._transfers import *
from ._views import *
