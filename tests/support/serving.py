"""A server on loopback, in a thread of the test's process."""

import contextlib
import functools
import http.client
import json
import threading
import time

from prometheus_client.parser import text_string_to_metric_families

from strata_triton.options import Sampling
from strata_triton.server import listening
from strata_triton.server.options import ServerOptions
from strata_triton.server.running import Server


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Served:
    def __init__(self, llm, server, port):
        self.llm, self.server, self.port, self.url = llm, server, port, f"http://127.0.0.1:{port}"

    @functools.cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    @functools.cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key="key", max_retries=0)

    def send(self, path, body=None, headers=(), method=None):
        """An open connection, whose response has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
        return connection

    def ask(self, *arguments, **keywords):
        """The status, the body and the headers."""
        with contextlib.closing(self.send(*arguments, **keywords)) as connection:
            response = connection.getresponse()
            text, is_json = response.read().decode(), response.headers.get_content_type() == "application/json"
            return response.status, json.loads(text) if is_json else text, response.headers

    def metric(self, name, **labels):
        samples = (
            sample for family in text_string_to_metric_families(self.ask("/metrics")[1]) for sample in family.samples
        )
        return next(
            (sample.value for sample in samples if (sample.name, sample.labels) == (f"strata_triton_{name}", labels)), 0
        )


@contextlib.contextmanager
def serving(llm, defaults=None, **options):
    with listening.bind("127.0.0.1", 0) as listener:
        server = Server(llm, defaults or Sampling(), ServerOptions(**options), listener)
        served, thread = (
            Served(llm, server, listener.getsockname()[1]),
            threading.Thread(target=server.serve_until_stopped),
        )
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield served
        finally:
            server.should_exit = True
            thread.join()
