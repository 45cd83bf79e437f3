"""Let a test patch `strata_triton.device` as if it were one module."""

import sys
from types import ModuleType

from strata_triton import device as devices


class _AsOneModule(ModuleType):
    def __setattr__(self, name, value):
        """Its modules import from each other, so one name can be bound in several."""
        super().__setattr__(name, value)
        for path, module in list(sys.modules.items()):
            if path.startswith(f"{self.__name__}.") and name in vars(module):
                setattr(module, name, value)


def pass_device_patches_on():
    devices.__class__ = _AsOneModule
