import json
from collections import Counter

import pytest

import strata_triton as st
from tests.runtime.test_placement import SMALL, greedy, routes_seen
from tests.support.command import run_command
from tests.support.graphs import pretend_graphs
from tests.support.internals import resident
from tests.support.placement import EXPERTS, LAYERS, SPEC, USED, WHOLE, expert_sizes, tokens, write_mixed, write_strp


@pytest.fixture
def saved(mixed, tmp_path):
    with st.load(mixed, save_expert_profile=tmp_path / "profile.json", **SMALL) as llm:
        greedy(llm, [5, 6], 2)
    return tmp_path / "profile.json"


@pytest.mark.parametrize("cache", [None, WHOLE // 4])
def test_a_profile_ranks_the_real_routes(cache, mixed, tmp_path, monkeypatch):
    options = SMALL | {"device": "cpu", "precision": "exact"}  # padded, the CPU would round activations otherwise
    with st.load(mixed, **options) as llm, routes_seen(monkeypatch) as seen:
        greedy(llm, tokens(20), 5)
    routes = Counter((layer, expert) for layer, chunks in seen.items() for chunk in chunks for expert in chunk)
    pretend_graphs(monkeypatch)  # the padding must not count
    with st.load(mixed, expert_cache=cache, save_expert_profile=tmp_path / "p", **options) as llm:
        greedy(llm, tokens(20), 5)
    content = json.loads((tmp_path / "p").read_text())
    assert (content["format"], content["version"]) == ("strata_triton expert profile", 1)
    assert list(map(tuple, content["ranking"])) == sorted(routes, key=lambda pair: (-routes[pair], pair))
    assert [path.name for path in tmp_path.iterdir()] == ["p"]


def test_a_saved_profile_spares_the_misses(mixed, saved):
    with st.load(mixed, expert_cache=WHOLE * 2 // 3, ram=0, expert_profile=saved, **SMALL) as llm:
        stats = greedy(llm, [5, 6], 2).stats
    assert (stats.expert_hits, stats.expert_misses, stats.file_bytes) == (3 * LAYERS * USED, 0, 0)


def test_version_1_as_it_was_released(mixed, saved):
    signs = json.loads(saved.read_text())["router"]
    saved.write_text(
        '{"format": "strata_triton expert profile", "version": 1, "layers": 4, "experts": 16, '
        f'"router": "{signs}", "ranking": [[3, 15], [0, 2]]}}'
    )
    with st.load(mixed, expert_cache=WHOLE // 2, expert_profile=saved, **SMALL) as llm:
        assert resident(llm) == {(3, 15), (0, 2)}


def test_stratas_profile_fills_the_cache_from_the_top(mixed, tmp_path):
    pairs = [(layer, expert) for expert in reversed(range(EXPERTS)) for layer in range(LAYERS)]
    profile = write_strp(tmp_path / "hot.strp", pairs[:1] + pairs)
    with st.load(mixed, **SMALL) as llm:
        expected = llm.logits(tokens(30))
    with st.load(mixed, expert_cache=sum(expert_sizes()) * 305 // 100, expert_profile=str(profile), **SMALL) as llm:
        assert resident(llm) == set(pairs[: 3 * LAYERS])
        assert llm.logits(tokens(30)).equal(expected)


def test_another_quantization_is_the_same_model(saved, tmp_path):
    other = write_mixed(tmp_path / "other.gguf", spec=SPEC._replace(router="BF16", gate_up={"Q8_0": LAYERS}))
    with st.load(other, expert_cache=WHOLE // 2, expert_profile=saved, **SMALL) as llm:
        assert resident(llm)


def test_a_profile_of_another_model_is_refused(saved, tiny, tmp_path):
    for model, profile, message in [
        (write_mixed(tmp_path / "other.gguf", seed=1), saved, "same sizes but other routers"),
        (tiny.gguf, saved, "with 4 layers of 16 experts"),
        (tiny.gguf, write_strp(tmp_path / "a.strp", [(0, 0)], 48, 512), "with 48 layers of 512 experts"),
    ]:
        with pytest.raises(st.StrataError, match=f"of another model.*{message}"):
            st.load(model, expert_profile=profile)


def test_a_damaged_profile_is_refused(mixed, saved, tmp_path):
    good, strp = json.loads(saved.read_text()), write_strp(tmp_path / "good.strp", [(0, 1), (1, 1)]).read_bytes()
    changes = [{"ranking": [[0, 16]]}, {"ranking": [[-1, 0]]}, {"ranking": [[0, 1.5]]}, {"ranking": 3}, {"router": 3}]
    for content, message in [
        *((json.dumps(good | change).encode(), "damaged") for change in changes),
        (json.dumps(good | {"version": 2}).encode(), "version 2, and this release reads 1"),
        (write_strp(tmp_path / "b", [(0, 0)], version=7).read_bytes(), "version 7"),
        (write_strp(tmp_path / "b", [(4, 0)]).read_bytes(), "an expert that the model lacks"),
        *((strp[:size], "cut short") for size in (4, 20, 30)),
        *((junk, "neither one of ours nor a STRP") for junk in (b"", b"[]", b"\xff\xfe\0", b"[" * 10**5)),
    ]:
        saved.write_bytes(content)
        with pytest.raises(st.StrataError, match=f"cannot serve as an expert profile: .*{message}"):
            st.load(mixed, expert_profile=saved)
    for name, message in [(tmp_path / "absent", "does not exist"), (tmp_path, "not a file"), (5, "must be the path")]:
        with pytest.raises(st.StrataError, match=message):
            st.load(mixed, expert_profile=name)


def test_saving_destroys_nothing(mixed, saved, tmp_path):
    before = saved.read_text()
    st.load(mixed, save_expert_profile=saved).close()
    assert saved.read_text() == before
    for name in (mixed, write_strp(tmp_path / "a.strp", [(0, 0)]), tmp_path, tmp_path / "no/folder"):
        with pytest.raises(st.StrataError, match=r"another name|writable folder"):
            st.load(mixed, save_expert_profile=name)
    flags = ["--expert-profile", saved, "--save-expert-profile", saved, "--expert-cache", "0.3 MiB", "--device", "cpu"]
    done = run_command("generate", mixed, "x", "--raw", "--max-tokens", "1", *flags)
    assert done.returncode == 0 and "expert hits" in done.stderr, done.stderr
    old, new = ({*map(tuple, json.loads(text)["ranking"])} for text in (before, saved.read_text()))
    assert old < new
