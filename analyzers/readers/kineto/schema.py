"""The fields of a torch.profiler event that are read. msgspec skips the others without building them."""

from contextlib import suppress
from decimal import Decimal
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Raw, Struct, field

from llmprof.trace import NONE

Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Lane = int | str | None
ABSENT = Raw()
# From here on, in µs, a double no longer holds every ns.
EXACT_BELOW_US = 2.0**43


class Args(Struct, gc=False, frozen=True):
    correlation: Int64 | None = None
    device: Lane = None
    stream: Lane = None
    grid: Raw = ABSENT
    block: Raw = ABSENT
    registers: Int64 | None = field(default=None, name="registers per thread")
    shared_bytes: Int64 | None = field(default=None, name="shared memory")
    bytes: Int64 | None = None
    dims: Raw = field(default=ABSENT, name="Input Dims")
    types: Raw = field(default=ABSENT, name="Input type")
    elements_in: Int64 | None = field(default=None, name="In msg nelems")
    elements_out: Int64 | None = field(default=None, name="Out msg nelems")
    dtype: Any = None
    collective: Any = field(default=None, name="Collective name")
    group: Any = field(default=None, name="Process Group Name")
    group_ranks: Raw = field(default=ABSENT, name="Process Group Ranks")
    name: Any = None


NO_ARGS = Args()


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: Lane = None
    tid: Lane = None
    ts: float = float("nan")
    dur: float = NONE
    args: Args = NO_ARGS
    # Not in any file: the fraction of a µs that `ts` is too large to hold.
    extra_ns: int = field(default=0, name="\N{NO-BREAK SPACE}")


class _Frame(Struct, gc=False):
    """An Event of the commonest kind. With no args and no text of its own but its name, it is made faster."""

    ph: Literal["X"]
    cat: Literal["python_function"]
    name: str
    pid: Lane
    tid: Lane
    ts: float
    dur: float
    extra_ns: int = field(default=0, name="\N{NO-BREAK SPACE}")


class _ExactTime(Struct, gc=False):
    ts: Decimal = Decimal(0)


# Not strict, so that a number in quotes is a number.
_events = msgspec.json.Decoder(list[Event], strict=False)
_frames: msgspec.json.Decoder[Any] = msgspec.json.Decoder(list[_Frame])
_exact_times = msgspec.json.Decoder(list[_ExactTime])


def is_readable_arg(key: str, value: Any) -> bool:
    try:
        msgspec.json.decode(msgspec.json.encode({key: value}), type=Args, strict=False)
    except (ValueError, msgspec.DecodeError):
        return False
    return True


def _decode(array: bytes) -> list[Event]:
    """Kineto writes all Python frames in one run."""
    with suppress(msgspec.ValidationError):
        return _frames.decode(array)
    return _events.decode(array)


def decode_events(array: bytes) -> list[Event]:
    events = _decode(array)
    all_small = max(map(attrgetter("ts"), events), default=0) < EXACT_BELOW_US
    if not all_small and any(event.ts >= EXACT_BELOW_US and event.ts % 1 > 0 for event in events):
        for event, exact in zip(events, _exact_times.decode(array), strict=True):
            if EXACT_BELOW_US <= event.ts < 2.0**53:
                whole = int(exact.ts)
                event.ts, event.extra_ns = float(whole), round((exact.ts - whole) * 1000)
    return events
