"""How a router's logits become each token's experts and routing weights: the description, and its reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

LEAST_MASS = 1e-20  # is added to the sum that renormalises, since every sigmoid may be 0


class Routing(NamedTuple):
    """An expert's probability is its routing weight. Experts are chosen by that, plus any bias for the choice."""

    sigmoid: bool = False  # of each logit; otherwise the softmax over all
    normed: bool = True  # the chosen probabilities are divided by their sum
    scale: float = 1.0  # of the routing weights
    groups: int = 1  # of neighbouring experts
    groups_used: int = 1  # those whose two best experts sum highest; the others' experts are not chosen
    takes_bias: bool = False  # the file may have a bias for the choice


SOFTMAX = Routing()


@dataclass(frozen=True, eq=False)
class Router:
    """One layer's routing, with its constants on the device."""

    routing: Routing = SOFTMAX
    logit_scale: float = 1.0
    logit_bias: torch.Tensor | None = None  # float32 [experts], added after the scale
    choice_bias: torch.Tensor | None = None  # likewise, added to the probabilities for the choice alone

    @property
    def ranks_logits(self) -> bool:
        """Whether the best logits decide, and their softmax is the weights. No other probability is needed then."""
        routing = self.routing
        return not routing.sigmoid and routing.normed and routing.groups == 1 and self.choice_bias is None


PLAIN_ROUTER = Router()


def choose_experts_reference(
    logits: torch.Tensor, top_k: int, router: Router = PLAIN_ROUTER
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's experts, best first, and their routing weights. Of equals, the first ranks higher."""
    routing, logits = router.routing, logits.double() * router.logit_scale
    if router.logit_bias is not None:
        logits = logits + router.logit_bias
    probabilities = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    scores = logits if router.ranks_logits else probabilities.float()
    if router.choice_bias is not None:
        scores = scores + router.choice_bias
    if routing.groups > 1:
        grouped = scores.unflatten(1, (routing.groups, -1))
        ranks = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True).argsort(1)
        scores = grouped.masked_fill(ranks[:, :, None] >= routing.groups_used, -torch.inf).flatten(1)
    ids = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = probabilities.gather(1, ids)
    if routing.normed:
        weights = weights / (weights.sum(1, keepdim=True) + LEAST_MASS)
    return ids.int(), (weights * routing.scale).float()
