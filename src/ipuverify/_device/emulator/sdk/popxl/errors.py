class UndefinedValue(Exception):
    """A tensor's IPU or tile set is not known yet."""
