"""The slots of a looped model's states, against the lists that its definition keeps."""

import itertools

import pytest

from strata_triton.models.loop import Loop


def by_definition(loop):
    """Yield what each mix reads: its states, and its messages. A state is named by the mix that completed it."""
    stored, messages, mixes = [], [], itertools.count()

    def run(layers):
        for layer in layers:
            x = next(mixes)
            restarts = layer == loop.start and bool(messages)
            if restarts:
                messages[-1], x = x, entered
            yield [*stored, x], list(messages)
            if layer % loop.span == 0:
                stored.append(x)
            yield [*stored, next(mixes)], list(messages)

    yield from run(range(loop.start))
    shared, entered = len(stored), 2 * loop.start
    for number in range(loop.passes):
        if number:
            messages[:], stored[shared:] = [*stored[shared + 1 :], None], []
        yield from run(range(loop.start, loop.end))
    messages.clear()
    yield from run(range(loop.end, loop.layers))
    yield [*stored, next(mixes)], []


@pytest.mark.parametrize("passes", [1, 2, 3, 4])
@pytest.mark.parametrize("sizes", [(24, 6, 6, 18), (2, 1, 1, 2), (9, 1, 2, 5), (7, 2, 2, 4), (12, 3, 3, 12)])
def test_each_mix_finds_its_states(sizes, passes):
    loop = Loop(*sizes, passes)
    held, found = [None] * loop.slots, []
    for x, slots in enumerate([*(slots for visit in loop.visits() for slots in visit[1:]), loop.output]):
        messages = held[slots.first_message : slots.first_message + slots.messages] + [x] * slots.restarts
        found.append(([held[slot] for slot in slots.mixed] + [x] * (not slots.restarts), messages))
        if slots.keep >= 0:
            held[slots.keep] = x
    assert found == list(by_definition(loop))


def test_inkling_mini_makes_48_visits_with_six_slots():
    loop = Loop(24, 6, 6, 18, 3)
    assert [visit.layer for visit in loop.visits()] == [*range(18), *range(6, 18), *range(6, 24)] and loop.slots == 6
