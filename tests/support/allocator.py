"""How large a block torch's GPU allocator would need for some work, found on the CPU."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_SMALL = 1 << 20  # smaller requests have a pool of their own


class BestFit(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.high_water, self._taken = 0, {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        given = [*arguments, *(keywords or {}).values()]
        old = {tensor.untyped_storage().data_ptr() for tensor in given if isinstance(tensor, torch.Tensor)}
        for tensor in result if isinstance(result, tuple | list) else [result]:
            storage = tensor.untyped_storage() if isinstance(tensor, torch.Tensor) else None
            if storage is not None and storage.nbytes() > _SMALL and storage.data_ptr() not in old:
                weakref.finalize(storage, self._taken.pop, self._take(storage.nbytes() + _SMALL))
        return result

    def _take(self, size):
        starts = sorted(self._taken)
        ends = [0, *(start + self._taken[start] for start in starts)]
        gaps = [(start - end, end) for end, start in zip(ends, starts, strict=False) if start - end >= size]
        place = min(gaps)[1] if gaps else ends[-1]
        self._taken[place], self.high_water = size, max(self.high_water, place + size)
        return place
