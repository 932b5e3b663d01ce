"""Lists of dtypes to parametrise tests with."""

from typing import List as _List

from . import dtypes as _dtypes


def get_all_dtypes() -> _List[_dtypes.dtype]:
    return [dtype for dtype in _dtypes._BY_NAME.values() if dtype is not _dtypes.bool]


def get_all_int_dtypes(
    include_signed: bool = True, include_unsigned: bool = True
) -> _List[_dtypes.dtype]:
    wanted = {True: include_signed, False: include_unsigned}
    return [dtype for dtype in get_all_dtypes() if dtype.is_int and wanted[dtype.is_signed]]
