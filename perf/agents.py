"""Measure what several agents meet on a benchmark model, through the library. Prints one JSON line for each part."""

import argparse
import itertools
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from synth_model import token_ids

import strata_triton as st
from strata_triton.tools import benchmark

Results = dict[str, Any]
SAMPLING = {name: getattr(benchmark.SAMPLING, name) for name in ("temperature", "top_k", "top_p")}
_SEEDS = itertools.count(1)


def text(tokens: int) -> list[int]:
    """Return ids that no cache has seen."""
    seed = next(_SEEDS)
    return [seed, *token_ids(tokens - 1, seed).tolist()]


def endless(llm: st.Model) -> Results:
    """Return the sampling keywords of a reply that only `max_tokens` ends."""
    return {"logit_bias": dict.fromkeys(llm.tokenizer.end_tokens, -100), "seed": 0}


def sampled(llm: st.Model, sequences: int, tokens: int = 256) -> Results:
    """Time `generate_batch` with the default sampling, on prompts that the prefix cache has."""
    prompts = [text(512) for _ in range(sequences)]
    llm.generate_batch(prompts, max_tokens=1)
    began = time.perf_counter()
    replies = llm.generate_batch(prompts, max_tokens=tokens, **endless(llm))
    speed = sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - began)
    return {"sequences": sequences, "sampled_tok_s": round(speed, 1)}


def streamed(
    llm: st.Model, prompt: list[int] | None = None, settle: int = 128, tokens: int = 256, **more: Any
) -> Results:
    """Time `stream` with the benchmark's sampling, by a clock outside it. The first tokens settle the drafters."""
    keywords = SAMPLING | {"seed": 0, "max_tokens": 1 + settle + tokens} | more
    marks, count = [], 0
    for chunk in llm.stream(prompt or text(512), **keywords):
        count += len(chunk.tokens)
        marks.append((count, time.perf_counter()))
    assert chunk.stats
    if count <= settle + tokens // 2:
        raise SystemExit(f"the reply has ended after {count} tokens, which is too few to time")
    (first, began), (last, ended) = marks[settle], marks[-1]
    return {
        "stream_tok_s": round((last - first) / (ended - began), 1),
        "stats_tok_s": round(chunk.stats.decode_tok_s, 1),
        "drafted": chunk.stats.drafted,
        "accepted": chunk.stats.accepted,
    }


def in_a_string(llm: st.Model, settle: int = 128, tokens: int = 256) -> Results:
    """Compare the speed inside a JSON schema's string with that of free text, after the same prompt.

    A bias keeps the string open. The free text has it too, so that only the grammar differs.
    """
    quotes = [token for token in range(len(llm.tokenizer)) if b'"' in llm.tokenizer.bytes_of(token)]
    # The grammar still forces the opening quote, since it allows nothing else there.
    bias, prompt = dict.fromkeys([*quotes, *llm.tokenizer.end_tokens], -100), text(512)
    free = streamed(llm, prompt, settle, tokens, logit_bias=bias)
    inside = streamed(llm, prompt, settle, tokens, logit_bias=bias, json_schema={"type": "string"})
    return {"free": free, "in_a_string": inside, "ratio": round(inside["stream_tok_s"] / free["stream_tok_s"], 3)}


def pauses(llm: st.Model, tokens: int = 32768, streams: int = 3) -> Results:
    """Find the longest time between two chunks of some streams, while another request's prompt is read."""
    stop, started = threading.Event(), threading.Barrier(streams + 1)

    def arrivals(prompt: list[int]) -> list[float]:
        times = []
        for _ in llm.stream(prompt, cancel=stop, **endless(llm)):
            times.append(time.perf_counter())
            if len(times) == 16:
                started.wait()
        return times

    long = text(tokens)
    with ThreadPoolExecutor(streams) as pool:
        readers = [pool.submit(arrivals, text(512)) for _ in range(streams)]
        started.wait()
        began = time.perf_counter()
        llm.generate(long, max_tokens=1)
        seconds = time.perf_counter() - began
        time.sleep(0.3)
        stop.set()
    runs = [reader.result() for reader in readers]
    gaps = [later - earlier for times in runs for earlier, later in itertools.pairwise(times) if earlier > began]
    during = sum(began < at < began + seconds for times in runs for at in times)
    return {
        "longest_pause_ms": round(1e3 * max(gaps)),
        "prompt_tok_s": round(tokens / seconds),
        "stream_tok_s": round(during / streams / seconds, 1),
    }


def turns(llm: st.Model, conversations: int = 6, tokens: int = 16000, side: int = 15000, rounds: int = 3) -> Results:
    """Let conversations take turns, each followed by a side request of a text of its own.

    A turn could reuse all of the last one's prompt and reply.
    """
    talks, reused, possible, waits = [text(tokens) for _ in range(conversations)], 0, 0, []
    for turn, talk in itertools.product(range(rounds), talks):
        known, began = len(talk) * (turn > 0), time.perf_counter()
        talk += text(200) if turn else []
        stream = llm.stream(talk, max_tokens=32, **endless(llm))
        chunks = [next(stream)]
        waits += [time.perf_counter() - began] if turn else []
        chunks += stream
        assert chunks[-1].stats
        reused, possible = reused + chunks[-1].stats.cached_tokens * (turn > 0), possible + known
        talk += [token for chunk in chunks for token in chunk.tokens]
        llm.generate(text(side), max_tokens=8, **endless(llm))
    return {"reused": round(reused / possible, 4), "first_token_ms": round(1e3 * sorted(waits)[len(waits) // 2])}


def first_token(llm: st.Model, prompt: list[int]) -> Results:
    began = time.perf_counter()
    reply = llm.generate(prompt, max_tokens=1)
    return {"first_token_ms": round(1e3 * (time.perf_counter() - began)), "cached_tokens": reply.stats.cached_tokens}


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(model: str, scratch: Path | None, tokens: int = 32000, **options: Any) -> Iterator[Results]:
    """Read a conversation, and ask for it again after a new load: with its files in the page cache, and without."""
    prompt = text(tokens)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for source in ("its tokens", "the page cache", "the disk"):
            if source == "the disk":
                drop_from_page_cache(Path(folder))
            with st.load(model, prefix_cache_dir=folder, **options) as llm:
                yield {"from": source} | first_token(llm, prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("part", choices=["sampled", "streamed", "string", "pauses", "turns", "restart"])
    parser.add_argument("--vram", help="as the option of load")
    parser.add_argument("--prefix-cache", help="likewise")
    parser.add_argument("--sequences", type=int, default=8, help="for sampled")
    parser.add_argument("--scratch", type=Path, help="for restart: a folder on the disk to measure")
    args = parser.parse_args()
    options = {"vram": args.vram, "prefix_cache": args.prefix_cache}
    if args.part == "restart":
        for result in restart(args.model, args.scratch, **options):
            print(json.dumps(result), flush=True)
        return
    with st.load(args.model, **options) as llm:
        parts = {"sampled": lambda llm: sampled(llm, args.sequences), "pauses": pauses, "turns": turns}
        parts |= {"streamed": streamed, "string": in_a_string}
        print(json.dumps(parts[args.part](llm)))  # type: ignore[operator]


if __name__ == "__main__":
    main()
