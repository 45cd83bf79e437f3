"""The peer's card: its link, its experts, and its life from the load to `close`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from .... import device as devices
from ....kernels import startup
from ....kernels.matrices import DECODE_ROWS
from ....models.layers.base import Backend
from ....models.layers.moe import MoE
from ....options import LoadOptions
from ....support.sizes import size_text
from ...counters import Counters
from ...micro_batches import ChunkSplitter
from ...planner.placement import Mask
from ...planner.plan import Plan
from ..resident import HeldExperts
from ..transport import Link
from .decode import PeerDecode
from .exchange import PeerExchange

_log = logging.getLogger(__name__)


class Peer:
    """A second card that holds some experts for good, and computes the routes to them."""

    def __init__(
        self,
        main: Backend,
        plan: Plan,
        options: LoadOptions,
        held: Mask,
        splitter: ChunkSplitter,
        counters: Counters,
        layers: Sequence[MoE],
    ) -> None:
        assert plan.peer
        self._plan, self._card = plan, plan.peer
        self.link = link = Link("peer", torch.device(plan.peer.machine.name), main.device, options.direct_copies)
        self.exchange = None  # unless it takes part in prefill
        with link.current():
            self.experts = HeldExperts(replace(main, device=link.device), plan.needs, held, layers)
            if plan.peer_prefills:
                self.exchange = PeerExchange(main, plan, link, self.experts, splitter, counters)
        self.decode = PeerDecode(main.device, plan, link, self.experts, counters)

    def prepare_kernels(self, show: bool) -> None:
        config, longest = self._plan.needs.config, self._plan.prefill if self.exchange else 1
        with self.link.current():
            startup.prepare(self._dry_run, longest, config.experts, config.top_k, self.link.device, show)

    def _dry_run(self, tokens: int) -> None:
        """Make the peer's kernel calls for a batch of so many tokens."""
        self.experts.dry_run_load()
        x = torch.empty(tokens, self._plan.needs.config.width, dtype=torch.float32, device=self.link.device)
        ids = x.new_zeros(tokens, self._plan.needs.config.top_k, dtype=torch.int32)
        for layer in range(self._plan.needs.layers):
            rows = self.exchange.cast(layer, tokens, x) if self.exchange and tokens > DECODE_ROWS else x
            self.experts.rows(layer, tokens, rows, ids)

    def load(self, layers: Sequence[MoE], show: bool) -> None:
        link, card = self.link, self._card
        with link.current():
            self.experts.load(layers, f"Loading {link.name}", show)
        self.decode.open()
        _log.info(
            "%s computes %d experts (%s) for %s, with exchange buffers of %s and %s",
            *(link.name, sum(card.experts), size_text(card.expert_bytes)),
            *("prompts and decode" if self.exchange else "decode only", size_text(card.exchange_bytes)),
            "direct copies" if link.is_direct else "copies through the host",
        )

    def reserve_for_chunk(self) -> None:
        """Keep one block for a chunk's buffers, or those of each new length would pile up."""
        with self.link.current():
            devices.reserve(self._plan.needs.peer_work_bytes(self._plan.prefill, on_gpu=True), self.link.device)
