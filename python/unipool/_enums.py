"""The enums of `unipool.core`. The extension module imports them, and knows their members by name."""

import enum


class _Enum(enum.Enum):
    def __repr__(self) -> str:
        return str(self)

    def __int__(self) -> int:
        return self.value


class DeviceType(_Enum):
    """A kind of processor. `auto` leaves the choice between the two to the planner."""

    __module__ = "unipool.core"

    cpu = 0
    gpu = 1
    auto = 2


class DtypeCategory(_Enum):
    """A family of dtypes, for `issubdtype`."""

    __module__ = "unipool.core"

    complexfloating = 0
    floating = 1
    inexact = 2
    signedinteger = 3
    unsignedinteger = 4
    integer = 5
    number = 6
    generic = 7
