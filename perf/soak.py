"""Send a server mixed requests from several clients, bad and abandoned ones among them, and compare every answer
with the one that it gave alone. Flags that are not listed here go to `strata-triton serve`."""

import argparse
import contextlib
import http.client
import json
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psutil

CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
WORDS = "the quick brown fox naps café 中文 🦙 12 <|im_end|> <think>".split()  # noqa: SIM905
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 5}, "hot": {"type": "boolean"}},
    "required": ["city", "hot"],
    "additionalProperties": False,
}
MISTAKES = [
    b'{"messages": [',
    b"[" * 100_000,
    {"temperature": 9},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    {"messages": [{"role": "user", "content": "? " * 20_000}]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
]
TIGHT = ["--precision", "exact", "--parallel", "3", "--prefix-cache", "64MiB"]  # later flags replace these
SAMPLES = 10  # of the memory
MOST_GROWTH_MIB = 16  # between the two halves' peaks: VRAM goes up and down as prompts borrow slots


class Request(NamedTuple):
    path: str
    body: dict[str, Any]


@contextlib.contextmanager
def server(command: Sequence[object], **options: Any) -> Iterator[tuple[psutil.Process, int]]:
    """Runs a serve command on a free port, and ends it as a service manager would."""
    with subprocess.Popen([*map(str, command), "--port", "0"], stderr=subprocess.PIPE, text=True, **options) as child:
        assert child.stderr
        log: list[str] = []
        reader = threading.Thread(target=log.extend, args=[child.stderr])
        try:
            while not (found := re.search(r"^Serving .*:(\d+)$", line := child.stderr.readline())):
                log.append(line)
                if not line:
                    raise RuntimeError("".join(log))
            reader.start()
            yield psutil.Process(child.pid), int(found[1])
        finally:
            child.terminate()
            if reader.ident:
                reader.join()
    if child.returncode or "Traceback" in "".join(log):
        raise RuntimeError(f"exit code {child.returncode}:\n" + "".join(line for line in log if line[0] != "["))


def make_requests(count: int, rng: random.Random) -> list[Request]:
    """Conversations grow from each other and share system messages, so that they meet in the prefix cache."""

    def words(most: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    talks, requests = [[{"role": "system", "content": words(60)}] for _ in range(3)], []
    for _ in range(count):
        earlier = rng.choice([talk for talk in talks if len(talk) < 8])
        messages = [*earlier, {"role": "user", "content": words(30)}]
        talks.append([*messages, {"role": "assistant", "content": words(10)}])
        body: dict[str, Any] = {"max_tokens": rng.randint(1, 24), "seed": rng.randrange(99), "top_k": 20}
        body |= {"temperature": rng.choice([0, 0.8]), "presence_penalty": rng.choice([0, 1])}
        body |= {"chat_template_kwargs": {"enable_thinking": (kind := rng.randrange(6)) == 0}, "messages": messages}
        request = [  # the fourth repeats itself, so drafts are accepted, and may be long enough to be swapped out
            Request(CHAT, {"stop": ["e", "o"], "logprobs": True}),
            Request(CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
            Request(
                CHAT, {"tools": [{"name": "f", "parameters": SCHEMA}], "tool_choice": "required", "max_tokens": 99}
            ),
            Request(CHAT, {"logit_bias": {"70": 100, "71": 100}, "max_tokens": rng.choice([20, 250])}),
            Request(MESSAGES, {"max_tokens": rng.choice([body["max_tokens"], 120])}),
            Request(TEXT, {"prompt": words(100), "chat_template_kwargs": None}),
        ][kind]
        requests.append(Request(request.path, body | request.body))
    return requests


def send(port: int, path: str, body: dict[str, Any] | bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
    return connection


def answer(port: int, request: Request, stream: bool) -> dict[str, str]:
    """What a reply says, alike for both protocols and whether it was streamed or not."""
    with contextlib.closing(send(port, request.path, request.body | {"stream": stream})) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    said: dict[str, str] = {} if response.status == 200 else {"error": text}

    def note(fields: dict[str, Any]) -> dict[str, Any]:
        for name in ("content", "reasoning_content", "text", "thinking", "arguments", "finish_reason", "stop_reason"):
            if isinstance(value := fields.get(name), str) and value:
                said[name] = said.get(name, "") + value
        said.update({"error": text} if "error" in fields else {})
        return fields

    for data in re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if stream else [text]:
        json.loads(data, object_hook=note)
    return said


def act(port: int, requests: list[Request], alone: list[dict[str, str]], number: int) -> str:
    rng = random.Random(number)
    index, stream, luck = rng.randrange(len(requests)), rng.random() < 0.5, rng.random()
    if luck < 0.1:
        mistake = rng.choice(MISTAKES)
        body = mistake if isinstance(mistake, bytes) else requests[index].body | {"tool_choice": None} | mistake
        with contextlib.closing(send(port, CHAT, body)) as connection:
            return "refused" if connection.getresponse().status == 400 else "wrong"
    if luck < 0.25:
        path, body = requests[index]
        with contextlib.closing(send(port, path, body | {"stream": stream, "max_tokens": 500})) as connection:
            if stream and rng.random() < 0.5:
                connection.getresponse().read(600)  # into the reply
            else:
                time.sleep(rng.random() * 0.3)
        return "abandoned"
    if (found := answer(port, requests[index], stream)) != alone[index]:
        print(f"request {index}: {found!a}, but alone {alone[index]!a}", file=sys.stderr)
    return "equal" if found == alone[index] else "wrong"


def memory(process: psutil.Process) -> dict[str, int]:
    host = sum(member.memory_info().rss for member in (process, *process.children())) >> 20
    sample = {"host_mib": host, "files": process.num_fds(), "threads": process.num_threads()}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        sample["vram_mib"] = sum(map(int, subprocess.check_output(query).split()))
    return sample


def soak(flags: Sequence[object], total: int, distinct: int, clients: int = 8) -> dict[str, Any]:
    requests, outcomes, samples = make_requests(distinct, random.Random(0)), Counter[str](), []
    with server([sys.executable, "-m", "strata_triton", "serve", *TIGHT, *flags]) as (process, port):
        alone = [answer(port, request, stream=False) for request in requests]
        if failed := [result for result in alone if "error" in result]:
            raise RuntimeError(failed[0]["error"])
        with ThreadPoolExecutor(clients) as pool:
            for part in range(SAMPLES):
                outcomes.update(pool.map(lambda n: act(port, requests, alone, n), range(part, total, SAMPLES)))
                answer(port, requests[0], stream=False)  # the queue is empty after it
                samples.append(memory(process))
                print(dict(outcomes), samples[-1], file=sys.stderr, flush=True)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            counted = re.findall(r"^strata_triton_(\w+)_total (\S+)", connection.getresponse().read().decode(), re.M)
    series, half = {name: [sample[name] for sample in samples] for name in samples[0]}, SAMPLES // 2
    growth = max(max(values[half:]) - max(values[:half]) for name, values in series.items() if name.endswith("_mib"))
    return {
        "ok": not outcomes["wrong"] and growth <= MOST_GROWTH_MIB,
        "outcomes": outcomes,
        "memory": series,
        "counters": {name: int(float(value)) for name, value in counted},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--distinct", type=int, default=300, help="the good requests are drawn from so many")
    args, flags = parser.parse_known_args()
    print(json.dumps(result := soak([args.model, *flags], args.requests, args.distinct)))
    sys.exit(not result["ok"])


if __name__ == "__main__":
    main()
