"""Streams and events. Work is done when it is issued, so there is never anything to wait for."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from opforge.npu.bindings._internals import DEVICE_TYPE
from opforge.npu.device._settings import Device, index_of
from opforge.npu.plugin._missing import lacking

from . import utils

__all__ = ["Event", "Stream", "current_stream", "default_stream", "set_stream", "stream"]
__getattr__ = lacking(__name__)

_stream_ids = itertools.count(1)


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.device: torch.device | None = None
        self._is_timed = enable_timing
        self._seconds = 0.0

    def record(self, stream: torch.Stream | None = None) -> None:
        self.device = (stream or current_stream()).device
        self._seconds = time.perf_counter()

    def wait(self, stream: torch.Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """Returns milliseconds on the host, which say nothing about an Ascend chip."""
        if not (self._is_timed and end_event._is_timed):
            raise RuntimeError("Both events must be created with argument 'enable_timing=True'.")
        if self.device is None or end_event.device is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._seconds - self._seconds) * 1e3


class Stream(torch.Stream):
    priority: int

    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> "Stream":
        identity = identity or {
            "stream_id": next(_stream_ids),
            "device_index": index_of(device, RuntimeError),
        }
        stream = super().__new__(cls, **identity | {"device_type": DEVICE_TYPE})
        stream.priority = priority
        return stream

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: torch.Stream) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        if isinstance(event, Event):  # torch's own has nothing to record on this device
            event.record(self)
        return event

    def __enter__(self) -> "Stream":
        _selected.scopes.append(scope := stream(self))
        scope.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        _selected.scopes.pop().__exit__(None, None, None)


class _Selected(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, torch.Stream] = {}
        self.scopes: list[Any] = []


_selected = _Selected()


@cache
def _default_stream(index: int) -> Stream:
    return Stream(stream_id=0, device_index=index)


def default_stream(device: Device = None) -> Stream:
    return _default_stream(index_of(device))


def current_stream(device: Device = None) -> torch.Stream:
    return _selected.streams.get(index_of(device), default_stream(device))


def set_stream(stream: torch.Stream | None) -> None:
    """Selects the stream, and its device too."""
    if stream is not None:
        utils.set_device(stream.device)
        _selected.streams[stream.device_index] = stream


@contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    before = [] if stream is None else [current_stream(stream.device), current_stream()]
    set_stream(stream)
    try:
        yield
    finally:
        for earlier in before:
            set_stream(earlier)
