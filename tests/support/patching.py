"""Let a test patch `strata_triton.device` as if it were one module."""

from types import ModuleType

from strata_triton import device as devices


class _AsOneModule(ModuleType):
    def __setattr__(self, name, value):
        """Its modules import from each other, so one name can be bound in several."""
        super().__setattr__(name, value)
        for module in vars(self).values():
            if isinstance(module, ModuleType) and module.__package__ == self.__name__ and name in vars(module):
                setattr(module, name, value)


def pass_device_patches_on():
    devices.__class__ = _AsOneModule


def forget_the_card():
    """Drop all that was cached for a device, which may now stand for another card."""
    # Not at the top, since Triton reads TRITON_INTERPRET when it is imported.
    from strata_triton.kernels import tiles
    from strata_triton.kernels.gpu import launching
    from strata_triton.kernels.tuning import choosing

    for cached in vars(tiles).values():
        getattr(cached, "cache_clear", lambda: None)()
    launching._binaries.clear()
    choosing.forget()
