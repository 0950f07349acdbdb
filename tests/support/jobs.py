"""Starting jobs and their processes in tests, and leaving none behind.

    result = run_job(["my-worker"], workers=2, servers=1, flags=["--pcap", folder])

    with Processes(scheduler=free_address(), workers=1, servers=1) as job:
        server = job.start("tillite-server")
        worker = job.start("my-worker", rank=0)
        worker.await_output("step 10")
        server.kill()
        assert worker.finish() != 0 and "server 0" in worker.output
"""
import os
import re
import signal
import socket
import subprocess
import tempfile
import time

_held_ports = []
_ROLES_BY_COMMAND = {"tillite-server\0": "server", "tillite-server\0--scheduler-only\0": "scheduler"}


def free_port():
    """A TCP port on which a job can listen, and that the kernel will give to nobody else."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _held_ports.append(holder)
    if len(_held_ports) > 64:
        _held_ports.pop(0).close()
    return holder.getsockname()[1]


def free_address():
    return f"127.0.0.1:{free_port()}"


def environment(**settings):
    """This process's environment with settings added: join_timeout="2s" becomes TILLITE_JOIN_TIMEOUT."""
    return os.environ | {f"TILLITE_{name.upper()}": str(value) for name, value in settings.items()}


def wait_until(condition, what, timeout=30):
    """Return the first true value of condition(). `what` is text, or a function that gives it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if callable(what) else what}"
        time.sleep(0.005)
    return value


def _live_processes():
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", errors="replace") as file:
                state, _, _, session = file.read().rpartition(")")[2].split()[:4]
        except (OSError, ValueError):
            continue
        if state != "Z":
            yield int(pid), int(session)


class Process:
    """A command in a session of its own, with standard output and error together in `output`."""

    def __init__(self, command, env=None, **options):
        self.command = [str(part) for part in command]
        self._log = tempfile.TemporaryFile("ab+")
        self._final_output = None
        options.setdefault("stdin", subprocess.DEVNULL)
        self.popen = subprocess.Popen(self.command, env=env, stdout=self._log, stderr=subprocess.STDOUT,
                                      start_new_session=True, **options)
        self.pid = self.popen.pid

    @property
    def output(self):
        if self._final_output is not None:
            return self._final_output
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    @property
    def returncode(self):
        return self.popen.poll()

    def await_output(self, pattern, timeout=30):
        """The first match of a regular expression. It fails at once if the process ends without one."""
        def look():
            ended = self.returncode is not None
            match = re.search(pattern, self.output, re.MULTILINE)
            assert match or not ended, f"{self.command} ended without printing {pattern!r}:\n{self.output}"
            return match
        return wait_until(look, lambda: f"{pattern!r} in:\n{self.output}", timeout)

    def finish(self, timeout=30):
        wait_until(lambda: self.returncode is not None, lambda: f"{self.command} to end:\n{self.output}", timeout)
        return self.returncode

    def succeed(self, timeout=30):
        assert self.finish(timeout) == 0, f"{self.command} ended with {self.returncode}:\n{self.output}"
        return self.output

    def kill(self, number=signal.SIGKILL):
        self.popen.send_signal(number)

    def session(self):
        """The live processes that it and its descendants have started, itself included."""
        return [pid for pid, session in _live_processes() if session == self.pid]

    def close(self):
        # A launcher gets the chance to remove its files.
        if self.returncode is None:
            self.kill(signal.SIGINT)
            try:
                self.popen.wait(2)
            except subprocess.TimeoutExpired:
                pass
        for pid in self.session():
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                pass
        self.popen.wait()
        self._final_output = self.output
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Processes:
    """Processes started one by one with common settings, and ended together."""

    def __init__(self, **settings):
        self.settings = settings
        self.started = []

    def start(self, *command, host=None, env=None, **settings):
        """`host` is one of support.netns; `env` holds more variables; the other arguments are settings."""
        process = Process(host.command(*command) if host else command,
                          env=environment(**(self.settings | settings)) | (env or {}))
        self.started.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.started:
            process.close()


def start_job(command, workers=1, servers=1, flags=(), env=None, **options):
    """`tillite run` as a Process, to use in a `with`."""
    return Process(["tillite", "run", "-w", workers, "-s", servers, *flags, "--", *command],
                   env=os.environ | (env or {}), **options)


def run_job(command, workers=1, servers=1, flags=(), env=None, timeout=60, check=True, **options):
    """`tillite run` to its end. The result has `returncode` and `output`."""
    with start_job(command, workers, servers, flags, env, **options) as job:
        job.succeed(timeout) if check else job.finish(timeout)
        assert not job.session(), f"the job left processes behind:\n{job.output}"
    return job


def node_pid(job, role, rank):
    """The process that `tillite run` has started as that "worker", "server" or "scheduler"."""
    def look():
        assert job.returncode is None, f"the job has ended:\n{job.output}"
        with open(f"/proc/{job.pid}/task/{job.pid}/children") as file:
            children = file.read().split()
        for pid in children:
            try:
                with open(f"/proc/{pid}/environ", errors="replace") as variables, \
                        open(f"/proc/{pid}/cmdline", errors="replace") as command:
                    env = dict(entry.partition("=")[::2] for entry in variables.read().split("\0"))
                    its_role = env.get("DMLC_ROLE", _ROLES_BY_COMMAND.get(command.read(), "worker"))
            except OSError:
                continue
            if its_role == role and env.get("TILLITE_RANK") == str(rank):
                return int(pid)
        return None
    return wait_until(look, lambda: f"{role} {rank} to start:\n{job.output}")
