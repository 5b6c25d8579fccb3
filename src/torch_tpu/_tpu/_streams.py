"""Streams and events. A device has one launch order, which honours every wait between streams."""

from typing import Any, Self

import torch

from ._devices import Device, current_device, index_of, set_device


class Stream(torch.Stream):
    def __new__(
        cls, device: Device = None, priority: int = 0, *, pinned: str | None = None, **ids: int
    ) -> Self:
        if pinned not in (None, "dense"):
            raise ValueError(f"pinned={pinned!r}: all work runs on the TensorCore. Use 'dense'.")
        make: Any = super().__new__
        place = torch.device("tpu", index_of(device))
        stream: Self = make(cls, **ids) if ids else make(cls, place, priority=priority)
        return stream

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "tpu"


class Event(metaclass=_EventType):
    """Makes a plain `torch.Event`, since `elapsed_time` accepts no subclass."""

    def __new__(  # type: ignore[misc]
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
        device: Device = None,
    ) -> torch.Event:
        if interprocess:
            raise NotImplementedError("tpu events cannot be shared between processes")
        return torch.Event("tpu", enable_timing=enable_timing, blocking=blocking)


def _ours(stream: torch.Stream, stream_id: int) -> Stream:
    ids = {"device_index": stream.device_index, "device_type": stream.device_type}
    return Stream(None, 0, pinned=None, stream_id=stream_id, **ids)


def current_stream(device: Device = None) -> Stream:
    stream = torch.accelerator.current_stream(index_of(device))
    return _ours(stream, stream.stream_id)


def default_stream(device: Device = None) -> Stream:
    return _ours(current_stream(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


def is_current_stream_capturing() -> bool:
    return False


class StreamContext:
    """Makes a stream and its device the current ones inside a `with` block. None does nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outside: list[tuple[Stream, int]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outside.append((current_stream(self.stream.device), current_device()))
            set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        if self.stream is not None:
            stream, device = self._outside.pop()
            set_stream(stream)
            set_device(device)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
