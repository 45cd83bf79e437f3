"""Ways to run several sequences at once, and to see which batches they get."""

import numpy as np

from strata_triton.runtime.scheduler import DecodeBatch
from strata_triton.runtime.sequence import Sequence
from tests.support.internals import runner_of


class Recital(Sequence):
    """It goes through a text after a prompt of its first tokens, and keeps every row of logits."""

    def __init__(self, text, start):
        super().__init__(text[:start], None)
        self.text, self.rows, self.goal = text, [], start

    room = property(lambda self: len(self.text) - len(self.ids))
    is_paused = property(lambda self: len(self.ids) > self.goal)

    def draw(self, logits):
        self.rows.append(logits.copy())
        self.ids.append(self.text[len(self.ids)])
        self.is_finished = not self.room
        return None if self.is_finished else self.ids[-1]

    def fail(self, error):
        raise error


def recite(llm, texts, start):
    """Each text's logits. The prompts run one by one, so that their chunks fall alike, and the rest all at once."""
    recitals = [Recital(text, start + index % 3) for index, text in enumerate(texts)]
    for recital in recitals:
        llm.engine.add(recital)
        while not recital.rows:
            llm.engine.step()
    for recital in recitals:
        recital.goal = len(recital.text)
    while not all(recital.is_finished for recital in recitals):
        llm.engine.step()
    return [np.stack(recital.rows) for recital in recitals]


def watch_batches(llm, monkeypatch):
    """Lists each batch from now on: a step as its sequences' rows, and a chunk as its number of tokens."""
    seen, run = [], runner_of(llm).run

    def watched(batch):
        lengths = [
            end - start for _, start, end, _ in (batch.runs if isinstance(batch, DecodeBatch) else [batch.tokens])
        ]
        seen.append(lengths if isinstance(batch, DecodeBatch) else lengths[0])
        return run(batch)

    monkeypatch.setattr(runner_of(llm), "run", watched)
    return seen


def steps_in(batches):
    return [batch for batch in batches if isinstance(batch, list)]
