"""The tests' way into a loaded model. Whatever reaches past the public API does so through here."""

import numpy as np
import torch

from strata_triton.kernels.slot_table import ABSENT
from strata_triton.runtime.forcing import ForcedSequence


class Stepper:
    """Teacher forcing, one call at a time. The logits are copies."""

    def __init__(self, llm):
        self._llm, self.sequence = llm, None

    def prefill(self, ids, turn=None):
        """Without a `turn` it starts afresh. Otherwise it uses the prefix cache, and `cached` says how far."""
        return self._begin(ids, turn).prefill().copy()

    def _begin(self, ids, turn=None):
        self.close()
        self.sequence = ForcedSequence(self._llm.engine, list(ids), turn)
        return self.sequence

    def close(self):
        if self.sequence:
            self.sequence.close()

    __del__ = close

    def all_logits(self, ids):
        rows = []
        self._begin(ids).prefill(lambda first, logits: rows.append(logits.copy()))
        return torch.from_numpy(np.concatenate(rows))

    def decode(self, token):
        return self.sequence.decode(token)[0].copy()

    @property
    def cached(self):
        return self.sequence.cached_tokens


def prefill_then_decode(llm, ids, steps):
    """Every position's logits of a prompt, and then those of some decode steps."""
    stepper = Stepper(llm)
    rows = stepper.all_logits(ids[:-steps])
    return torch.cat([rows, *(torch.from_numpy(stepper.decode(token))[None] for token in ids[-steps:])])


def calls_of(monkeypatch, owner, name):
    """The arguments of each later call of a method, with its object first."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


def plan_of(llm):
    return llm.engine.plan


def counters_of(llm):
    return llm.engine.counters()


def runner_of(llm):
    return llm.engine.runner


def prefix_cache_of(llm):
    return llm.engine.scheduler.prefix_cache


def checkpoints_of(llm):
    return prefix_cache_of(llm)._checkpoints.kept


def set_drafters(llm, drafters):
    llm.engine.speculator.drafters, llm.engine.speculator.chain = drafters, None


def decode_pieces(llm):
    """The number of graphs that a decode step of one token is."""
    return runner_of(llm).decode_steps[1].graph.pieces


def experts_of(llm):
    return runner_of(llm).experts


def cache_of(llm):
    return experts_of(llm).cached.cache


def slabs_of(cache):
    return cache._slabs


def slab_sizes_of(cache):
    return cache._slab_sizes


def store_of(llm):
    return experts_of(llm).cached.store


def pinned_pages(llm):
    return [pages.bytes for pages in store_of(llm).ram._pages]


def held_slots(llm):
    """A tensor of the main card's experts, where it and the peers hold all."""
    return experts_of(llm).resident._slots[0]


def mover_and_its_file(llm):
    mover = experts_of(llm).cached.mover
    return mover, mover.read_buffers


def cpu_executor(llm):
    return experts_of(llm).cached.decode.cpu


def has_launcher(llm):
    return cpu_executor(llm)._launcher is not None


def cpu_internals(llm):
    """The CPU's pool, the rows of its mailbox, their shape, and the fence after which they may be read."""
    executor = cpu_executor(llm)
    return executor._pool, executor._rows, executor._shape, executor._published


def links_of(llm):
    cached = experts_of(llm).cached
    return [helper.link for helper in cached.store.helpers] if cached else []


def side_streams(llm):
    """By name, all of this process's that the further cards' work goes through."""
    cached, peers = experts_of(llm).cached, experts_of(llm).peers
    streams = {"ring": cached.prefill.stream} if cached else {}
    for link in links_of(llm):
        streams |= {f"{link.name} home {end}": stream for end, stream in enumerate(link.inbound.streams)}
        streams[link.name] = link.stream
    for number, exchange in enumerate(peers.exchanges if peers else ()):
        streams |= {f"peer {number} out": exchange.outbound, f"peer {number} home": exchange.inbound}
    return streams


def resident(llm):
    """The (layer, expert) pairs that have a slot."""
    slots = cache_of(llm).table.slots.cpu().numpy().reshape(plan_of(llm).needs.layers, -1)
    return set(map(tuple, np.argwhere(slots != ABSENT).tolist()))


def check_slot_table(llm):
    cache, experts = cache_of(llm), plan_of(llm).needs.config.experts
    slots, owners = (tensor.cpu().numpy() for tensor in (cache.table.slots, cache.table.owners))
    held = np.flatnonzero(slots != ABSENT)
    assert (owners[slots[held]] == held).all() and np.count_nonzero(owners[:-1] != ABSENT) == len(held)
    for expert in held:
        pool = cache.layer_slots[expert // experts]
        assert pool.first_slot <= slots[expert] < pool.end_slot
    assert sum(map(len, slabs_of(cache))) == plan_of(llm).expert_bytes


def in_ram(llm):
    return set(map(tuple, np.argwhere(store_of(llm).ram.held).tolist()))


def check_tiers(llm):
    """Each expert in RAM has a buffer of its own, with the bytes that the file has for it."""
    ram, layers = store_of(llm).ram, runner_of(llm).model.moe_layers
    experts_of(llm).cached.prefill.stream.synchronize()
    assert len(set(ram.buffer_of[ram.held].tolist())) == ram.held.sum() <= sum(plan_of(llm).in_ram)
    for layer, expert in in_ram(llm):
        held = ram.view(ram.buffer_of[layer, expert]).numpy()[0]
        for part, tensor in zip(plan_of(llm).needs.shapes[layer].parts, layers[layer].experts, strict=True):
            assert np.array_equal(held[part.raw_offset :][: tensor.data[0].size], tensor.data[expert].reshape(-1))


def running_job(served):
    return next(job for job in list(served.server.app.jobs._open) if job.is_running)
