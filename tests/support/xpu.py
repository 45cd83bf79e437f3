"""A stand-in for `torch.xpu`. It has only what `device` may use, and a test holds it to the real signatures."""

import contextlib
from types import SimpleNamespace

from tests.support.graphs import capturing

GIB = 1 << 30


def card(name, device_id, gib, sub_group_sizes, integrated=False):
    newer = min(sub_group_sizes) == 16
    return SimpleNamespace(
        name=f"Intel(R) {name}", device_id=device_id, total_memory=gib * GIB, sub_group_sizes=sub_group_sizes,
        is_integrated_gpu=integrated, driver_version="1.6.33276", has_subgroup_matrix_multiply_accumulate=True,
        has_subgroup_2d_block_io=newer, has_fp64=newer,
    )  # fmt: skip


B580 = card("Arc(TM) B580 Graphics", 0xE20B, 12, [16, 32])
A770 = card("Arc(TM) A770 Graphics", 0x56A0, 16, [8, 16, 32])
LUNAR_LAKE = card("Arc(TM) 140V GPU (16GB)", 0x64A0, 18, [16, 32], integrated=True)


def stand_in(*cards):
    """Returns it, and the state through which a test steers and watches it."""
    state = SimpleNamespace(
        current=0, reserved=0, memory=None, stream=None, calls=[], clock=0.0, on_replay=lambda: None, refusal=None
    )

    state.lag = 0.0  # by which the card is behind the clock

    def index(device):
        return state.current if device is None else device.index

    class Stream:
        def __new__(cls, device=None, priority=0, **kwargs):
            return super().__new__(cls)

        def synchronize(self):
            state.calls.append("synchronize")

    class Event:
        def __new__(cls, enable_timing=False):
            event = super().__new__(cls)
            event._timed = enable_timing
            return event

        def record(self, stream=None):
            self._at, self._stream = state.clock, stream or state.stream

        def wait(self, stream=None):
            state.calls.append((state.stream, "waits for", self._stream))

        def synchronize(self):
            state.calls.append(("the host", "waits for", self._stream))

        def query(self):
            return self._at <= state.clock - state.lag

        def elapsed_time(self, end_event):
            assert self._timed and end_event._timed
            return end_event._at - self._at

    class XPUGraph:
        def __new__(cls, keep_graph=False):
            return super().__new__(cls)

        def capture_begin(self, pool=None):
            self._guard = capturing()
            self._guard.__enter__()

        def capture_end(self):
            self._guard.__exit__(None, None, None)
            if state.refusal:
                raise state.refusal

        def replay(self):
            state.calls.append("replay")
            state.on_replay()

    @contextlib.contextmanager
    def device(device):
        previous, state.current = state.current, index(device)
        try:
            yield
        finally:
            state.current = previous

    def mem_get_info(device=None):
        if isinstance(state.memory, Exception):
            raise state.memory
        total = cards[index(device)].total_memory
        return state.memory or (total - GIB - state.reserved, total)

    state.stream = Stream()
    api = SimpleNamespace(
        Stream=Stream, Event=Event, XPUGraph=XPUGraph, device=device, mem_get_info=mem_get_info,
        graph_pool_handle=lambda: (0, 1),
        is_available=lambda: bool(cards),
        device_count=lambda: len(cards),
        current_device=lambda: state.current,
        get_device_properties=lambda device=None: cards[index(device)],
        get_device_name=lambda device=None: cards[index(device)].name,
        memory_reserved=lambda device=None: state.reserved,
        empty_cache=lambda: state.calls.append("empty_cache"),
        current_stream=lambda device=None: state.stream,
        set_stream=lambda stream: setattr(state, "stream", stream),
    )  # fmt: skip
    return api, state


def pretend_target(monkeypatch, sees_dpas):
    """What Intel's Triton has found out about the card."""
    import triton

    backend = SimpleNamespace(properties={"has_subgroup_matrix_multiply_accumulate": sees_dpas})
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=dict)))
    monkeypatch.setattr(triton.compiler, "make_backend", lambda target: backend)
