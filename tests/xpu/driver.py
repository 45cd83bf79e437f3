"""A driver for Intel's Triton with no card behind it: it compiles for one, and launches on the CPU.

Triton's own specialization, options, caches and argument order all stay in play, and so does our launcher.
"""

import functools
from dataclasses import replace
from types import SimpleNamespace

import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from strata_triton import device as devices
from strata_triton.support import settings
from tests.support.patching import forget_the_card, pass_device_patches_on

from . import opencl
from .cards import CARDS


class _Launcher:
    def __init__(self, source, metadata):
        self._kinds = list(source.signature.values())

    def __call__(self, x, y, z, stream, load, metadata, launch_metadata, on_enter, on_exit, *arguments):
        threads = metadata.num_warps * metadata.threads_per_warp
        opencl.run(load(), (x, y, z), threads, metadata.shared, zip(self._kinds, arguments, strict=True))


class Driver:
    launcher_cls = _Launcher

    def __init__(self, card):
        self.card, self.utils = card, self

    def get_current_target(self):
        return GPUTarget("xpu", self.card.properties, 32)

    def get_current_device(self):
        return list(CARDS).index(self.card.family)  # Triton keeps a cache for each

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": self.card.shared_bytes}

    def load_binary(self, name, binary, shared_bytes, flags, device):
        return binary, functools.partial(opencl.load, binary, name), 0, 0


def pretend(card):
    """From here on, this process takes the CPU for `card`."""
    # The backend would build a SYCL helper, only to look up the card's name.
    nameless = SimpleNamespace(parse_device_arch=lambda number: "")
    backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *source: nameless
    triton.runtime.driver.set_active(Driver(card))
    settings.current = lambda: replace(settings.read(), interpret=True)  # the Triton backend, on CPU tensors
    pass_device_patches_on()
    devices.family = lambda device: card.family
    devices.name_and_driver = lambda device: (card.name, "none")
    forget_the_card()
