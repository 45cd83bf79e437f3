"""Have the Level Zero driver build the SPIR-V on stdin for its card, and print the bytes that it spills.

`native.py` starts this under the driver's own C library, with a kernel's name and its build flags.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_void_p

_CONTEXT, _MODULE, _KERNEL, _KERNEL_PROPERTIES = 0xD, 0x1B, 0x1D, 0x1E  # ze_structure_type_t
_ONLY_GPUS, _SPIRV = 1, 0


def _structure(kind, *fields):
    """Level Zero's structures all start with their kind and a link to the next. `fields` are ctypes values."""
    values = [c_uint32(kind), c_void_p(), *fields]
    names = [(f"field{index}", type(value)) for index, value in enumerate(values)]
    return type("Structure", (ctypes.Structure,), {"_fields_": names})(*values)


def main(name, flags):
    library, binary = ctypes.CDLL("libze_loader.so.1"), sys.stdin.buffer.read()

    def call(function, *arguments):
        if code := getattr(library, function)(*arguments):
            sys.exit(f"{function} returned {code & 0xFFFFFFFF:#x}")

    driver, device, context, module, kernel = (c_void_p() for _ in range(5))
    call("zeInit", _ONLY_GPUS)
    call("zeDriverGet", byref(c_uint32(1)), byref(driver))
    call("zeDeviceGet", driver, byref(c_uint32(1)), byref(device))
    call("zeContextCreate", driver, byref(_structure(_CONTEXT, c_uint32())), byref(context))
    source = c_uint32(_SPIRV), c_size_t(len(binary)), c_char_p(binary), c_char_p(flags.encode()), c_void_p()
    call("zeModuleCreate", context, device, byref(_structure(_MODULE, *source)), byref(module), None)
    call("zeKernelCreate", module, byref(_structure(_KERNEL, c_uint32(), c_char_p(name.encode()))), byref(kernel))
    properties = _structure(_KERNEL_PROPERTIES, (c_uint32 * 10)(), c_uint32(), (ctypes.c_uint8 * 32)())
    call("zeKernelGetProperties", kernel, byref(properties))
    print(properties.field3)  # spillMemSize


if __name__ == "__main__":
    main(*sys.argv[1:])
