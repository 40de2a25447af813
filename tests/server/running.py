"""A real server process, on a free port of loopback."""

import http.client
import json
import subprocess
import sys
import time

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "a key for the tests"


class Server:
    def __init__(self, folder, *options, keys=(KEY,)):
        self._log = folder / "server.log"
        command = [sys.executable, "-m", "jaxinfer", "serve", "--port", 0, "--name", "m", *options]
        command += [word for key in keys for word in ("--api-key", key)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stderr=log)
        wait_until(lambda: "Serving at" in self.log or self.process.poll() is not None, seconds=600)
        assert self.process.poll() is None, self.log
        self.url = self.log.partition("Serving at")[2].split()[0]
        self.root = self.url.removesuffix("/v1")
        self.http = httpx2.Client(
            base_url=self.root, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False, timeout=120
        )
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            assert self.process.wait(90) == 0
        finally:
            self.process.kill()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self._log.read_text()

    def metric(self, name, *labels):
        samples = (
            sample
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
        )
        values = [sample.value for sample in samples if sample.name == name and tuple(sample.labels.values()) == labels]
        assert values or name == "jaxinfer_requests_total"  # a status is listed once it has occurred
        return sum(values)

    def abandonable(self, body, path="/v1/completions"):
        """Sends a request, and returns the connection without reading from it."""
        connection = http.client.HTTPConnection(self.root.removeprefix("http://"), timeout=120)
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(body), headers)
        return connection

    def wait_until_idle(self):
        """Waits until the server has ended its background work, which takes memory."""

        def is_idle():
            before = self.metric("process_cpu_seconds_total")
            time.sleep(0.5)
            return self.metric("process_cpu_seconds_total") - before < 0.05

        wait_until(is_idle, seconds=600)

    def wait_for_sequences(self, running, waiting):
        def counts():
            return [self.metric("jaxinfer_sequences", state) for state in ("running", "waiting")]

        wait_until(lambda: counts() == [running, waiting])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
