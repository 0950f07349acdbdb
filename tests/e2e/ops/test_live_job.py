"""`tillite top`, `tillite capture`, Prometheus, DPDK telemetry and the dissector, on a running job."""
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import urllib.request

import pytest
from support.jobs import Process, node_pid, start_job, wait_until


@pytest.fixture(scope="module")
def job(build):
    flags = ["--metrics-listen", "127.0.0.1:0"]
    with start_job([build / "tests/e2e/ops/steady-worker"], workers=2, flags=flags) as job:
        job.await_output("worker 0 is steady")
        job.await_output("worker 1 is steady")
        job.server, job.worker = str(node_pid(job, "server", 0)), str(node_pid(job, "worker", 0))
        yield job


def tillite(*arguments, **options):
    return subprocess.run(["tillite", *map(str, arguments)], capture_output=True, text=True, timeout=60, **options)


def frames_in(path):
    """Each frame's bytes and original length. It fails on a file that is cut short."""
    data, at, frames = path.read_bytes(), 24, []
    while at < len(data):
        kept, length = struct.unpack_from("<II", data, at + 8)
        frames.append((data[at + 16:at + 16 + kept], length))
        at += 16 + kept
    assert at == len(data), f"{path} ends inside a frame"
    return frames


def test_top_reports_rates_latency_tables_and_the_slow_worker(job):
    result = tillite("top", "--json", job.server, job.worker)
    server, worker = map(json.loads, result.stdout.splitlines())
    assert (server["name"], worker["name"]) == ("server-0", "worker-0")
    assert server["rx_bytes_per_second"] > 80000 and server["retransmissions_per_second"] == 0
    assert worker["requests_per_second"] > 0 and 0 < worker["latency_ns"]["p50"] <= worker["latency_ns"]["p99"]
    tables = {table["name"]: table for table in server["tables"]}
    assert tables["weights"]["bytes"] >= 80000 and tables["weights"]["steps_per_second"] > 0
    assert tables['odd "name\\é']["rows"] == 10
    assert server["slowest_worker"]["rank"] == 1
    assert server["passes_ns"]["longest_activity"] in ("requests", "new rows") and server["passes_ns"]["p50"] > 0


def test_top_on_a_screen_shows_names_as_text(job):
    screen = tillite("top", "--interval", "500ms", "--all", job.server).stdout
    assert "slowest worker at server-0: worker 1" in screen and "stack_port_rcv_packets_total" in screen
    assert re.search(r"PASS p50.*\n +\d+ server-0 +[\d.]+[num]?s .* (requests|new rows) ", screen), screen
    assert 'odd "name\\é' in screen and "\033" not in screen, "a pipe gets no terminal codes"


def test_prometheus_is_served_although_another_client_says_nothing(job):
    ports = re.findall(r"metrics are at http://127.0.0.1:(\d+)/metrics", job.output)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_connection(("127.0.0.1", int(ports[0]))):
        pages = [direct.open(f"http://127.0.0.1:{port}/metrics", timeout=5).read().decode() for port in ports]
    assert len(pages) == 3
    for page in pages:
        series = [line.rpartition(" ")[0] for line in page.splitlines() if not line.startswith("#")]
        assert len(series) == len(set(series)), "Prometheus refuses a series that comes twice"
        assert all(re.fullmatch(r'tillite_\w+(\{(\w+="([^"\\\n]|\\["\\n])*",?)+\})?', name) for name in series)
    assert r'tillite_ps_table_rows{table="odd \"name\\é",shard="0"} 10' in "".join(pages)
    assert all(f'tillite_lcore_{name}_seconds_count{{lcore="0"}}' in page for page in pages for name in ("pass", "gap"))
    assert "tillite_ps_request_latency_seconds_bucket" in tillite("top", "--prometheus", job.worker).stdout


def test_capture_piped_to_tshark_shows_pushes_and_pulls(job, root):
    with subprocess.Popen(["tillite", "capture", "-c", "400", job.server], stdout=subprocess.PIPE) as capture:
        decoded = subprocess.run(["tshark", "-r", "-", "-X", f"lua_script:{root}/pmd-config/wireshark/tillite.lua"],
                                 stdin=capture.stdout, capture_output=True, text=True, timeout=60)
    assert capture.returncode == 0 and len(decoded.stdout.splitlines()) == 400, decoded.stderr
    for message in [r"dense push #\w{8} table \d+ round \d+ 80000 bytes", "dense pull", "rows push .* 10 ids",
                    "rows pull", r"reply #\w{8}"]:
        assert re.search(message, decoded.stdout), decoded.stdout
    requests = set(re.findall(r"(?:push|pull) (#\w{8})", decoded.stdout))
    assert len(requests & set(re.findall(r"reply (#\w{8})", decoded.stdout))) > 3, "replies name their requests"
    assert "Malformed" not in decoded.stdout and "Lua" not in decoded.stdout + decoded.stderr


def test_capture_filters_cuts_and_rotates(job, tmp_path):
    result = tillite("capture", "-w", tmp_path / "job.pcap", "-f", "greater 1000", "-s", "100", "-c", "95",
                     "--rotate-size", 24 + 10 * 116, "--keep", "3", job.server)
    assert "95 frames captured, 0 dropped" in result.stderr
    files = sorted(tmp_path.iterdir())
    assert [path.name for path in files] == ["job-00008.pcap", "job-00009.pcap", "job-00010.pcap"]
    assert [len(frames_in(path)) for path in files] == [10, 10, 5]
    assert all(len(data) == 100 and length >= 1000 for path in files for data, length in frames_in(path))


def test_the_doctor_walks_a_local_link_to_a_running_server(job):
    address = json.loads(tillite("top", "--json", "-i", "1ms", job.server).stdout)["address"]
    result = tillite("doctor", "--peer", address)
    assert result.returncode == 0 and re.search("^ok +transfer", result.stdout, re.MULTILINE), result.stdout


def test_a_stopped_capture_holds_nothing_up_and_reports_its_drops(job, tmp_path):
    def steps():
        report = json.loads(tillite("top", "--json", "-i", "1ms", job.server).stdout)
        return max(table["steps"] for table in report["tables"])

    with Process(["tillite", "capture", "-w", tmp_path / "job.pcap", "--buffer", "64K", job.server]) as capture:
        capture.await_output("capturing server-0")
        capture.kill(signal.SIGSTOP)
        first = steps()
        wait_until(lambda: steps() > first + 10, "the job to go on")
        capture.kill(signal.SIGINT)
        capture.kill(signal.SIGCONT)
        assert re.search(r", [1-9]\d* dropped", capture.succeed())
    assert len(frames_in(tmp_path / "job.pcap")) > 10, "what the buffer held at Ctrl-C is written"


@pytest.mark.parametrize("arguments, status, words", [
    (["capture", "-f", "udp prot 1"], 2, "pcap-filter(7)"),
    (["capture", "--rotate-size", "1M"], 2, "add -w FILE"),
    (["capture", "-w", "/dev/full"], 1, "No space left"),
    (["top", "--interval", "soon"], 2, '"soon" is not a time'),
    (["top", "--json=yes"], 2, "--json takes no value"),
    (["top", "--interface"], 2, "no option --interface; --help lists them"),
    (["top", "no-such-name"], 1, '"no-such-name"'),
])
def test_mistakes_are_named(job, arguments, status, words):
    result = tillite(*arguments, job.server)
    assert result.returncode == status and words in result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="SKIPPED: becoming another user needs root")
def test_another_user_cannot_attach(job, build):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for path in [build / "apps/tillite", *build.glob("stack/*.so.0"), *build.glob("ps/*.so.0")]:
            shutil.copy(path, folder)
        for command in ["top", "capture"]:
            result = subprocess.run([f"{folder}/tillite", command, job.server], env={"LD_LIBRARY_PATH": folder},
                                    user=65534, capture_output=True, text=True, timeout=30)
            assert result.returncode == 1 and "only its owner may attach" in result.stderr and not result.stdout


def test_dpdk_telemetry_has_the_figures(tmp_path):
    environment = os.environ | {"RUNTIME_DIRECTORY": str(tmp_path)}
    with Process(["tillite", "doctor", "--listen", "--telemetry"], env=environment) as doctor:
        doctor.await_output("Answering")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as telemetry:
            telemetry.connect(str(next(tmp_path.rglob("dpdk_telemetry.v2*"))))
            telemetry.recv(1024)
            telemetry.send(b"/tillite/metrics")
            assert "stack_roce_adp_retrans_total/lcore/0" in json.dumps(json.loads(telemetry.recv(65536)))


def test_the_files_of_a_killed_job_are_whole(build, tmp_path):
    with start_job([build / "tests/e2e/ops/steady-worker"], flags=["--pcap", tmp_path / "new/folder"]) as job:
        job.await_output("is steady")
        worker = node_pid(job, "worker", 0)
        os.kill(worker, signal.SIGSTOP)
        with open(tmp_path / f"new/folder/worker-0-{worker}.pcap", "ab") as file:
            file.write(struct.pack("<IIII", 0, 0, 4154, 4154) + b"as far as a killed write got")
        os.kill(worker, signal.SIGKILL)
        assert job.finish() != 0
    files = list((tmp_path / "new/folder").iterdir())
    assert len(files) == 2 and all(len(frames_in(path)) > 100 for path in files)
    with open("/proc/net/unix") as sockets:
        assert f"/{worker}/" not in sockets.read()
