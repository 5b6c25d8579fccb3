"""Calls the simulator through PJRT's C API, to make the mistakes that the runtime does not."""

import ctypes
import re

import numpy

from tools import simulator

_HEADER = re.sub(r"//.*", "", (simulator.CPU_LIBRARY.parent / "include/pjrt_c_api.h").read_text())
_ENTRIES = re.findall(r"_PJRT_API_STRUCT_FIELD\(PJRT_(\w+)\)", _HEADER)
_NARROW = {"bool": ctypes.c_bool, "int": ctypes.c_int, "PJRT_Error_Code": ctypes.c_int}
_library = ctypes.CDLL(str(simulator.LIBRARY))
_library.GetPjrtApi.restype = ctypes.POINTER(ctypes.c_void_p)
_WORDS_BEFORE_ENTRIES = 5
_TYPES = {"int32": 4, "float32": 11}
# One replica and one partition, for any device.
PORTABLE, TUPLED = b"\x1a\x04\x20\x01\x28\x01\x20\x01", b"\x10\x01"


class Refused(RuntimeError):
    pass


def struct(name, /, **values):
    """Its fields are the header's. A pointer is given as bytes, a list, an array or a struct."""
    body = re.search(rf"struct PJRT_{name} {{(.*?)\n}};", _HEADER, re.DOTALL)[1]
    body = re.sub(r"union {.*?};", "int64_t value;", body, flags=re.DOTALL)
    body = re.sub(r"void \(\*(\w+)\)\(.*?\)", r"void* \1", body, flags=re.DOTALL)
    fields = [field.split() for field in body.split(";")[:-1]]
    types = [(words[-1], _NARROW.get(" ".join(words[:-1]), ctypes.c_int64)) for words in fields]
    slack = ("slack", ctypes.c_int64)
    made = type(name, (ctypes.Structure,), {"_fields_": [*types, slack]})()
    made.struct_size, made.kept = type(made).slack.offset, []
    for field, value in values.items():
        setattr(made, field, _word(value, made.kept))
    return made


def _word(value, kept):
    if isinstance(value, int):
        return value
    if isinstance(value, bytes):
        value = ctypes.create_string_buffer(value)
    elif isinstance(value, list):
        value = numpy.array([_word(item, kept) for item in value], numpy.int64)
    kept.append(value)
    return value.ctypes.data if isinstance(value, numpy.ndarray) else ctypes.addressof(value)


def _invoke(name, args):
    entry = _library.GetPjrtApi()[_WORDS_BEFORE_ENTRIES + _ENTRIES.index(name)]
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(entry)(ctypes.addressof(args))


def call(name, /, **values):
    args = struct(f"{name}_Args", **values)
    if error := _invoke(name, args):
        _invoke("Error_Message", text := struct("Error_Message_Args", error=error))
        refusal = Refused(ctypes.string_at(text.message, text.message_size).decode())
        refusal.code = call("Error_GetCode", error=error).code
        _invoke("Error_Destroy", struct("Error_Destroy_Args", error=error))
        raise refusal
    return args


def is_ready(event):
    return call("Event_IsReady", event=event).is_ready


def wait(event):
    call("Event_Await", event=event)


def _option(name, value):
    is_text = isinstance(value, bytes)
    return struct(
        "NamedValue",
        name=name.encode(),
        name_size=len(name),
        type=0 if is_text else 1,
        value=value,
        value_size=len(value) if is_text else 1,
    )


class Client:
    """One of its own, with two devices, beside the runtime's."""

    def __init__(self, hbm_bytes):
        given = {"cpu_library": bytes(simulator.CPU_LIBRARY), "cpu_device_count": 2}
        options = [_option(*item) for item in (given | {"hbm_bytes": hbm_bytes}).items()]
        packed = b"".join(bytes(option)[: option.struct_size] for option in options)
        self.raw = call("Client_Create", create_options=packed, num_options=len(options)).client
        listed = call("Client_AddressableDevices", client=self.raw).addressable_devices
        self.devices = list((ctypes.c_int64 * 2).from_address(listed))

    def compile(self, text, options=PORTABLE):
        program = struct(
            "Program", code=text.encode(), code_size=len(text), format=b"mlir", format_size=4
        )
        sized = {"compile_options": options, "compile_options_size": len(options)}
        return call("Client_Compile", client=self.raw, program=program, **sized).executable

    def start_upload(self, array, lent=False):
        return call(
            "Client_BufferFromHostBuffer",
            client=self.raw,
            data=array,
            type=_TYPES[array.dtype.name],
            dims=list(array.shape),
            num_dims=array.ndim,
            host_buffer_semantics=int(lent),
            device=self.devices[0],
        )

    def upload(self, array):
        return self.start_upload(array).buffer

    def launch(self, program, *arguments, kept=()):
        """Returns the one result, and the event."""
        result, event = numpy.zeros((2, 1), numpy.int64)
        indices = {"non_donatable_input_indices": list(kept)}
        call(
            "LoadedExecutable_Execute",
            executable=program,
            options=struct("ExecuteOptions", num_non_donatable_input_indices=len(kept), **indices),
            argument_lists=[list(arguments)],
            num_devices=1,
            num_args=len(arguments),
            output_lists=[result],
            device_complete_events=event,
            execute_device=self.devices[0],
        )
        return int(result[0]), int(event[0])

    def memory(self):
        return call("Device_MemoryStats", device=self.devices[0])


def start_download(buffer, into):
    # A PJRT_Buffer_MemoryLayout: its two words, the tiled form's seven, and the type.
    layout = [76, 0, 56, 0, list(range(into.ndim))[::-1], into.ndim, 0, 0, 0, 0]
    sized = {"dst": into, "dst_size": into.nbytes}
    return call("Buffer_ToHostBuffer", src=buffer, host_layout=layout, **sized).event


def download(buffer, shape):
    wait(start_download(buffer, into := numpy.empty(shape, numpy.float32)))
    return into
