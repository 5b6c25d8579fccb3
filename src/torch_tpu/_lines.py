"""Finds the line of the user's code that has called into PyTorch."""

import linecache
import os
import re
import sys
import sysconfig
import threading
from types import FrameType
from typing import NamedTuple

import torch

_LIBRARIES = (
    *(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__)),
    "<eval_with",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TRACED_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()[:100]
        return f"{os.path.basename(self.file)}:{self.number}" + (f" `{source}`" if source else "")


def is_library(file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return standard or file.startswith(_LIBRARIES)


def _line(file: str, number: int) -> Line:
    # A path need not be valid Unicode, which C++ cannot be given.
    return Line(file.encode(errors="replace").decode(), number)


def users_line() -> Line:
    frame: FrameType | None = sys._getframe(1)
    # Backward's thread runs no code of the user's, but the main thread waits for it.
    for _ in range(2):
        while frame is not None and is_library(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is not None:
            return _line(frame.f_code.co_filename, frame.f_lineno)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return Line("<unknown>", 0)


def traced_line() -> Line | None:
    """While a compiled graph runs a node, the line that the node came from."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library(frame.f_code.co_filename):
        if frame.f_code.co_name == "run_node" and "node" in frame.f_locals:
            places = _TRACED_FRAME.findall(frame.f_locals["node"].stack_trace or "")
            own = [place for place in places if not is_library(place[0])]
            return _line(own[-1][0], int(own[-1][1])) if own else None
        frame = frame.f_back
    return None


def line_of_op() -> Line:
    return traced_line() or users_line()
