"""Python processes that a test drives one statement at a time, so that it can also stop or kill them."""
import json
import pathlib
import re
import subprocess
import sys
import urllib.request

import pytest
from support.jobs import Process, Processes, environment, free_address


class Interpreter(Process):
    def __init__(self, host, env):
        command = [sys.executable, pathlib.Path(__file__).with_name("interpreter.py")]
        super().__init__(host.command(*command) if host else command, env=env, stdin=subprocess.PIPE)
        self.sent = 0

    def begin(self, code):
        self.sent += 1
        self.popen.stdin.write(json.dumps(code).encode() + b"\n")
        self.popen.stdin.flush()

    def _outcome(self):
        return json.loads(self.await_output(rf"^outcome {self.sent}: (.*)\n", 120)[1])

    def result(self):
        outcome = self._outcome()
        assert "error" not in outcome, self.output
        return outcome["value"]

    def __call__(self, code):
        """Run statements, and return the value of the last if it is an expression."""
        self.begin(code)
        return self.result()

    def error_of(self, code):
        self.begin(code)
        return self._outcome().get("error", "it raised nothing")

    def close(self):
        super().close()
        self.popen.stdin.close()


class Cluster(Processes):
    def python(self, code=None, host=None, **settings):
        process = Interpreter(host, environment(**(self.settings | settings)))
        self.started.append(process)
        if code:
            process(code)
        return process

    @staticmethod
    def metrics(server):
        """The sum of each metric, over its labels."""
        url = server.await_output(r"metrics are at (\S+)\n")[1]
        sums = {}
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
            for name, value in re.findall(r"^tillite_(\w+)(?:{.*})? (\S+)$", answer.read().decode(), re.M):
                sums[name] = sums.get(name, 0) + float(value)
        return sums


@pytest.fixture
def cluster(build, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(build / "ps/python"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with Cluster(scheduler=free_address(), failure_dir="none", metrics_listen="127.0.0.1:0") as processes:
        yield processes
