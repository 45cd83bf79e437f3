"""Start or reach all the workers that the options name, before the plan that gives them their shares."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Collection, Iterator

from ....models.base import CausalLM
from ....options import LoadOptions
from ....support.card_names import Address, CardName
from ...planner.cards import Card, find_device
from .channel import ChannelError
from .client import WorkerClient
from .process import WorkerProcess
from .protocol import greeting


@contextlib.contextmanager
def blamed(client: WorkerClient) -> Iterator[None]:
    """Make a worker's failure during the load an error that names it."""
    try:
        yield
    except ChannelError as error:
        raise client.refusal(error) from None


def _close_all(clients: dict[int, WorkerClient], owner: int) -> None:
    if os.getpid() == owner:  # a fork must leave its parent's connections alone
        for client in clients.values():
            client.close()


class Workers:
    """`clients` and `offers` go by the peers' numbers. `close` also runs for a model that is never closed."""

    def __init__(self, model: CausalLM, options: LoadOptions, kind: str, starts_cards: bool = True) -> None:
        """`kind` is the main card's. Unless it `starts_cards`, only the workers with an address are asked."""
        self.clients, self.offers = dict[int, WorkerClient](), dict[int, Card]()
        self.close = weakref.finalize(self, _close_all, self.clients, os.getpid())
        names = options.peer_names if model.moe_layers else []
        asked = {number: name for number, name in enumerate(names) if starts_cards or isinstance(name, Address)}
        greeted = greeting(model.file) if asked else {}
        for number, name in asked.items():
            if isinstance(name, Address):
                self.clients[number] = WorkerClient(str(name), greeted, name)
            else:
                device = find_device("peer", name, kind)
                start = functools.partial(WorkerProcess, model.file.paths[0].absolute(), device, options)
                self.clients[number] = WorkerClient(str(device), greeted, start)

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for client in self.clients.values():  # so that they all import torch at once
                with blamed(client):
                    client.start()
            for number, client in self.clients.items():  # by turns, or they would disturb each other's trials
                with blamed(client):
                    offer, name = client.connect(), names[number]
                self.offers[number] = offer._replace(size=name.size) if isinstance(name, CardName) else offer
            on_failure.pop_all()

    def keep_only(self, numbers: Collection[int]) -> None:
        """Let go of the workers that the plan does not use."""
        for number in self.clients.keys() - numbers:
            self.clients.pop(number).close()
