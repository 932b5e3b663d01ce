from typing import Any


class Module:
    """A callable from which `Ir.create_graph` traces `build`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Your popxl.Module must override `build` method")
