"""The memory that holds a piece's registers, and the views of it that last from step to step."""

import threading
from collections.abc import Hashable
from weakref import WeakKeyDictionary, WeakValueDictionary

from steprule.backends.arrays.device import Device, Tensor

# With the little that is allocated beside it, temporaries stay under 64 MB.
MOST_BYTES = 56 * 10**6


class Buffer:
    """`views` has whatever its users have made of `memory`. Growing empties it, which frees the old memory."""

    def __init__(self, device: Device) -> None:
        self._device, self._size = device, 0
        self.memory: Tensor = None
        self.views: WeakKeyDictionary[Hashable, dict] = WeakKeyDictionary()

    def reserve(self, size: int) -> None:
        if size > self._size:
            self.views.clear()
            self.memory, self._size = None, 0
            self.memory, self._size = self._device.zero_bytes(size), size


_buffers: WeakValueDictionary[Hashable, Buffer] = WeakValueDictionary()


def shared_buffer(device: Device) -> Buffer:
    """All work that runs in order shares one, for as long as any of it holds on to it."""
    key = (device, device.queue(), threading.get_ident())
    return _buffers.get(key) or _buffers.setdefault(key, Buffer(device))
