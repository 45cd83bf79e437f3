"""All of a model's peers: their shares, their executors, and their life from the plan to `close`."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
import torch

from .... import device as devices
from ....kernels.slot_table import Integers
from ....models.layers.base import Backend
from ....models.layers.moe import MoE
from ....options import LoadOptions
from ....support.errors import reason_for
from ....support.progress import progress
from ....support.sizes import size_text
from ...counters import Counters
from ...planner.placement import Mask, Placement
from ...planner.plan import PeerPlan, Plan
from .channel import Message, field
from .client import WorkerClient
from .decode import NetworkStepExchange, PeerDecode, SharedStepExchange, StepExchange
from .exchange import Exchange
from .mailbox import Mailbox
from .network_exchange import NetworkExchange
from .protocol import MOST_UNDER_WAY, Terms
from .shared_exchange import SharedExchange
from .stand_in import StandIn
from .workers import Workers, blamed

_log = logging.getLogger(__name__)

_TESTED_BYTES = (8 << 20) + 5


class Peers:
    """The constructor has the workers start loading, and `open` waits for them."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        layers: Sequence[MoE],
        options: LoadOptions,
        workers: Workers,
        placement: Placement,
        ranking: Integers,
        counters: Counters,
    ) -> None:
        self._device, self._plan, needs = backend.device, plan, plan.needs
        self.clients = [workers.clients[peer.number] for peer in plan.peers]
        self.stand_in = StandIn(backend, needs, layers, counters)
        self.exchanges = list[Exchange]()
        self._steps = [list[StepExchange]() for _ in range(MOST_UNDER_WAY if plan.splits_steps else 1)]
        self._mailboxes: dict[WorkerClient, Mailbox] = {}
        for peer, client, held in zip(plan.peers, self.clients, placement.peers, strict=True):
            sizes = plan.prefill * peer.prefills, plan.decode_rows * peer.decodes
            terms = Terms(_hottest_first(held, ranking), *sizes, backend.exact, needs.is_halved, peer.sums)
            with blamed(client):
                handles = (self._add_network if peer.sums else self._add_shared)(peer, client, held, terms)
                client.assign(terms.message() | handles)
        self.decode = None
        if plan.peers_decode:
            self.decode = PeerDecode(backend.device, self._steps, self.stand_in, counters, options.ep_prefill)

    def _add_network(self, peer: PeerPlan, client: WorkerClient, held: Mask, terms: Terms) -> Message:
        """Make the exchanges with a peer that gets messages, and so no handle."""
        for steps in self._steps if peer.decodes else ():
            steps.append(NetworkStepExchange(client, held, self._plan.needs.config, terms.rows, self._device))
        if peer.prefills:
            self.exchanges.append(NetworkExchange(client, held, self._plan, self._device))
        return {}

    def _add_shared(self, peer: PeerPlan, client: WorkerClient, held: Mask, terms: Terms) -> Message:
        """Make the exchanges with a peer that shares memory, and return the handles of that."""
        sizes = self._plan.needs.config, terms.rows, terms.prefill
        memory = devices.SharedBuffer.on_host(Mailbox.size(*sizes), self._device)
        self._mailboxes[client] = mailbox = Mailbox(memory, *sizes, self._device)
        if peer.decodes:
            self._steps[0].append(SharedStepExchange(client, held, self._plan.needs.config, mailbox))
        if not peer.prefills:
            return {"mailbox": memory.handle}
        size = sum(self._plan.needs.exchange_bytes(terms.prefill))
        direct = self._direct_buffer(client, size) if peer.is_direct else None
        buffer = direct or devices.SharedBuffer.on_host(size, self._device)
        self.exchanges.append(SharedExchange(client, held, self._plan, self._device, mailbox, buffer, bool(direct)))
        return {"mailbox": memory.handle, "buffer": buffer.handle}

    def _direct_buffer(self, client: WorkerClient, size: int) -> devices.SharedBuffer | None:
        """Make a buffer on the main card, if the worker then reads and writes it faithfully."""
        generator, tested = torch.Generator().manual_seed(0), min(size, _TESTED_BYTES)
        sent = torch.randint(256, (tested,), dtype=torch.uint8, generator=generator, device="cpu")
        try:
            buffer = devices.SharedBuffer.on_card(size, self._device)
            buffer.bytes[:tested].copy_(sent)
            devices.synchronize(self._device)
            fault = field(client.request(invert=tested, buffer=buffer.handle), "fault", str)
            if not fault and torch.equal(buffer.bytes[:tested].cpu(), ~sent):
                return buffer
        except RuntimeError as error:
            fault = reason_for(error)
        _log.warning(
            "direct copies with peer %s fail their test (%s), so they go through the host",
            *(client.name, fault or "they change the bytes"),
        )
        return None

    def open(self, show: bool) -> None:
        exchanges = {exchange.client: exchange for exchange in self.exchanges}
        with progress("Loading the peers", len(self.clients), show) as advance:
            for client in self.clients:
                with blamed(client):
                    client.wait_until_ready()
                advance(1)
        for peer, client in zip(self._plan.peers, self.clients, strict=True):
            way = ""
            if isinstance(exchange := exchanges.get(client), SharedExchange):
                way = f", with exchange buffers of {size_text(peer.exchange_bytes)} and "
                way += "direct copies" if exchange.is_direct else "copies through the host"
            size = size_text(peer.expert_bytes + peer.ram_bytes)
            _log.info("peer %s computes %d experts (%s) for %s%s", client.name, sum(peer.experts), size, peer.duty, way)
        if self.decode:
            self.decode.is_open = True

    def drain(self) -> None:
        """Wait for any request that an interrupt has left under way."""
        for client in self.clients:
            client.drain()
            if (channel := client.ready) and client in self._mailboxes:
                self._mailboxes[client].drain(channel)


def _hottest_first(held: Mask, ranking: Integers) -> Integers:
    ranked = ranking[held.flat[ranking]]
    return np.concatenate([ranked, np.setdiff1d(np.flatnonzero(held), ranked)])
