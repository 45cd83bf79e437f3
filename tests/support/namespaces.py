"""Further machines on this one: a network namespace, behind a veth pair or a link that delays every packet."""

import collections
import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from typing import NamedTuple

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


class Host(NamedTuple):
    name: str  # of its namespace, and of this end of its link
    address: str

    @property
    def prefix(self):
        return "ip", "netns", "exec", self.name

    @contextlib.contextmanager
    def cut_off(self):
        """Its packets vanish, so that neither side is told."""
        ip(f"-n {self.name} route add blackhole {self.address[:-1]}1/32")
        try:
            yield
        finally:
            ip(f"-n {self.name} route del blackhole {self.address[:-1]}1/32")


def _relay(names, seconds, opened):
    """Carry packets between two TUN devices. Not every kernel has netem."""
    ends, queue = [os.open("/dev/net/tun", os.O_RDWR) for _ in names], collections.deque()
    for end, name in zip(ends, names, strict=True):
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    opened.set()
    while True:
        for end in select.select(ends, [], [], max(queue[0][0] - time.monotonic(), 0) if queue else None)[0]:
            queue.append((time.monotonic() + seconds, ends[1 - ends.index(end)], os.read(end, 1 << 16)))
        while queue and queue[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # that end is not up yet
                os.write(*queue.popleft()[1:])


@contextlib.contextmanager
def host(number, delay=0.0):
    """The addresses are of the range for benchmarks. `delay` is in seconds, for each direction."""
    name, network = f"st{os.getpid()}n{number}", f"198.18.{number}"
    with contextlib.ExitStack() as undo:
        ip(f"netns add {name}")
        undo.callback(ip, f"netns del {name}")
        if delay:
            context = multiprocessing.get_context("spawn")
            relay = context.Process(target=_relay, args=[(name, f"{name}f"), delay, opened := context.Event()])
            relay.start()
            undo.callback(relay.kill)
            assert opened.wait(60)
        else:
            ip(f"link add {name} type veth peer name {name}f")
            undo.callback(ip, f"link del {name}")  # it would outlast its namespace by a moment
        ip(f"link set {name}f netns {name}")
        for place, device, last in (("", name, 1), (f"-n {name}", f"{name}f", 2)):
            ip(f"{place} address add {network}.{last}/24 dev {device}")
            ip(f"{place} link set {device} mtu {60000 if delay else 1500} up")
        ip(f"-n {name} link set lo up")
        yield Host(name, f"{network}.2")
