"""Time the same reply from the library and through the server, in turns, on one loaded model."""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from soak import CHAT, MESSAGES, send

import strata_triton as st
from strata_triton.options import Sampling
from strata_triton.server import listening
from strata_triton.server.options import ServerOptions
from strata_triton.server.running import Server

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def request_seconds(port: int, path: str, body: dict[str, Any]) -> float:
    began = time.perf_counter()
    with contextlib.closing(send(port, path, body)) as connection:
        response = connection.getresponse()
        while response.read1():
            pass
    if response.status != 200:
        raise RuntimeError(f"{path} answered {response.status}")
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    client = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))  # so that it has its own interpreter lock
    with client, st.load(args.model, draft=None) as llm, listening.bind("127.0.0.1", 0) as listener:
        endless = dict.fromkeys(llm.tokenizer.end_tokens, -100)
        keywords: dict[str, Any] = {"max_tokens": args.tokens, "seed": 0, "logit_bias": endless}
        server = Server(llm, Sampling(seed=0, logit_bias=endless), ServerOptions(), listener)
        serving = threading.Thread(target=server.serve_until_stopped)
        serving.start()

        def library() -> float:
            began = time.perf_counter()
            assert len(llm.generate(QUESTION, **keywords).tokens) == args.tokens
            return time.perf_counter() - began

        def served(path: str, stream: bool) -> float:
            body = keywords | {"messages": QUESTION, "stream": stream}
            return client.submit(request_seconds, listener.getsockname()[1], path, body).result()

        ways = {
            "library": library,
            "blocking": lambda: served(CHAT, False),
            "streamed": lambda: served(CHAT, True),
            "streamed, /v1/messages": lambda: served(MESSAGES, True),
        }
        try:
            _, *rounds = [{name: way() for name, way in ways.items()} for _ in range(1 + args.rounds)]
        finally:
            server.should_exit = True
            serving.join()
    speeds = {name: [round(args.tokens / seconds[name], 1) for seconds in rounds] for name in ways}
    medians = {name: statistics.median(series) for name, series in speeds.items()}
    cost = {name: f"{1 - median / medians['library']:.1%}" for name, median in medians.items()}
    print(json.dumps({"tok_s": medians, "cost": cost, "rounds": speeds}))


if __name__ == "__main__":
    main()
