"""The one exception, the faults that a row can carry, and argument checks that raise."""

import enum
from collections.abc import Collection
from typing import Any

import numpy as np

# Positions are int32; the margin lets a kernel look one block past the end without wrapping.
MAX_LENGTH = 2**31 - 2**20


class KVCacheError(ValueError):
    """Any input that jkv refuses. `field` names what was wrong."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class Fault(enum.IntEnum):
    """Why a row stopped. Traced code cannot raise, so it records one of these instead."""

    NONE = 0
    OVERFLOW = enum.auto()
    BAD_TRIM = enum.auto()
    DEEP_TRIM = enum.auto()
    BAD_INDEX = enum.auto()
    CALIBRATION = enum.auto()
    TOKENS_LOST = enum.auto()
    NO_PAGE = enum.auto()
    SHARED_PAGE = enum.auto()
    BAD_PAGE = enum.auto()
    BAD_LENGTH = enum.auto()
    MASK = enum.auto()

    def error(self, where: str) -> KVCacheError:
        field, cause = _CAUSES[self]
        return KVCacheError(f"{where}: {cause}", field)


_CAUSES = {
    Fault.OVERFLOW: ("capacity", "overflow: the tokens do not fit the capacity"),
    Fault.BAD_TRIM: ("n", "trim refused: n is negative or greater than the length"),
    Fault.DEEP_TRIM: ("rollback", "trim refused: it needs tokens that have left the ring; raise rollback"),
    Fault.BAD_INDEX: ("rows", "row index out of range"),
    Fault.CALIBRATION: ("calibration", "insert refused: the two caches have different calibrations"),
    Fault.TOKENS_LOST: ("retention", "tokens that are needed have left the ring and are lost"),
    Fault.NO_PAGE: ("table", "the row needs a page that its table lacks"),
    Fault.SHARED_PAGE: ("table", "the row would write a shared page; give it its own with copy_pages"),
    Fault.BAD_PAGE: ("table", "page id out of range, copied to twice, or of another batch shard"),
    Fault.BAD_LENGTH: ("lengths", "the length is negative or past the capacity"),
    Fault.MASK: ("mask", "the mask is not causal, so a cache cannot honour it; see jkv.flax.padding"),
}


def integer(field: str, value: Any, least: int = 0, most: int = MAX_LENGTH) -> int:
    """`value` as a Python int within bounds."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise KVCacheError(f"{field} must be an integer, got {value!r:.80}", field)
    if not least <= value <= most:
        raise KVCacheError(f"{field} must be between {least} and {most}, got {value}", field)
    return int(value)


def one_of(field: str, value: Any, choices: Collection[Any]) -> Any:
    """The member of `choices` that equals `value`."""
    if isinstance(value, str | int | np.integer) and not isinstance(value, bool):
        for choice in choices:
            if choice == value:
                return choice
    raise KVCacheError(f"{field} must be one of {', '.join(map(str, choices))}; got {value!r:.80}", field)


def expect_type(field: str, value: Any, kind: Any, description: str) -> None:
    if not isinstance(value, kind):
        raise KVCacheError(f"{field} must be {description}, got {value!r:.80}", field)


def freeze(instance: Any, **fields: Any) -> None:
    """Stores checked values on a frozen dataclass that is being built."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
