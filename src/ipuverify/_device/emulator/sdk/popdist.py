"""popdist as it answers outside poprun. The emulator runs one instance."""


def isPopdistEnvSet() -> bool:
    return False


def getInstanceIndex() -> int:
    return 0


def getNumInstances() -> int:
    return 1


def __getattr__(name: str) -> object:
    raise AttributeError(f"popdist.{name} does not exist or is not implemented by the emulator")
