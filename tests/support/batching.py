"""Ways to run several sequences at once, and to see which batches they get."""

import numpy as np

import strata_triton as st
from strata_triton.runtime.drafters import Drafter, Proposal
from strata_triton.runtime.scheduler import DecodeBatch
from strata_triton.runtime.sequence import Sequence
from tests.support.internals import runner_of, set_drafters
from tests.support.placement import tokens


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


class Oracles(Drafter):
    """Drafts each of some texts, and spoils a quarter of the drafts."""

    def __init__(self, texts):
        self._texts, self._rng = texts, np.random.default_rng(0)

    def propose(self, last):
        text = next(text for text in self._texts if text[:5] == last.ids[:5].tolist())
        right = text[last.end : last.end + int(self._rng.integers(1, 4))]
        return Proposal("oracle", [(token + (self._rng.random() < 0.25)) % 300 for token in right])


def check_bits_together_and_alone(path, monkeypatch, sequences, length=40, start=9, **options):
    texts = [tokens(length - seed % 4, seed) for seed in range(sequences)]
    with st.load(path, **{"context": 64, "cpu_share": 0, "draft": "ngram", "parallel": sequences} | options) as llm:
        set_drafters(llm, [Oracles(texts)])
        batches = watch_batches(llm, monkeypatch)
        together = recite(llm, texts, start)
        widest, has_drafts = (
            max(map(len, steps_in(batches))),
            any(max(step) > 1 < len(step) for step in steps_in(batches)),
        )
        set_drafters(llm, [])
        for index, text in enumerate(texts):
            assert np.array_equal(together[index], recite(llm, [text], start + index % 3)[0])
    assert widest == sequences and has_drafts
