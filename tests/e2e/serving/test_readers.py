"""Readers of a job that is training."""
import re
import signal
import subprocess

import pytest
from support.jobs import wait_until
from support.netns import Network

# Every push adds 1 to each element, so the elements of a whole row are equal.
TRAIN = """
job = tillite.Job()
rows = tillite.SparseTable(job, "rows", 100, initializer=0.5, memory_limit="64M", evict=True)
dense = tillite.DenseTable(job, "dense", 100000)
def step():
    rows.push(IDS, np.ones((len(IDS), 100), "float32"))
    dense.push(np.ones(100000, "float32"))
    job.step()
step()
"""
READ = """
reader = tillite.Reader()
rows, dense = reader.table("rows", wait=100), reader.table("dense", wait=100)
def read():
    check_rows_are_whole(rows.pull(IDS))
    return the_value(dense.pull())
"""


def advances(process, counter, by=3):
    start = process(f"{counter}.count()")
    wait_until(lambda: process(f"{counter}.count()") >= start + by, f"{counter} to go on", 60)


@pytest.mark.parametrize("servers", [1, 0])
def test_a_reader_sees_whole_rows_changes_nothing_and_is_told_of_the_end(cluster, servers):
    cluster.settings |= {"workers": 1, "servers": servers, "rank": 0, "token": "secret"}
    reader = cluster.python()
    reader.begin(READ)
    server = cluster.start("tillite-server", lcores=2) if servers else None
    worker = cluster.python(TRAIN)
    reader.result()

    assert reader("[the_value(rows.pull(IDS)), read(), the_value(rows.pull(IDS + 1))]") == [1.5, 1, 0.5]
    for write in ("rows.push([1], np.ones((1, 100), 'float32'))", "rows.set(IDS, np.ones((len(IDS), 100), 'float32'))",
                  "dense.push_pull(np.ones(100000, 'float32'))", "dense.set_learning_rate(1)",
                  "rows.delete(IDS)", "rows.drop()"):
        assert "a reader can only pull" in reader.error_of(write)
    assert reader("[the_value(rows.pull(IDS)), read()]") == [1.5, 1]
    assert cluster.metrics(server or worker)["ps_table_rows"] == 3000
    assert re.search('no table "row".*"rows", "dense"', reader.error_of("reader.table('row')"))
    assert "token is wrong" in reader.error_of("tillite.Reader(token='guess')")

    worker("training = Repeating(step)")
    reader("reading = Repeating(read)")
    wait_until(lambda: reader("reading.count() and len(reading.seen)") > 10, "the reader to see ten rounds", 60)
    steps = worker("training.stop()") + 1
    assert worker("the_value(rows.pull(IDS))") == steps + 0.5
    worker("job.close()")
    if server:
        server.succeed()
    assert "JobFailed: the job has ended" in reader.error_of("reading.join(); reading.count()")
    reader("reader.close()")


@pytest.mark.parametrize("elastic", ["off", "on"])
def test_training_and_checkpoints_go_on_while_readers_stall_and_die(cluster, tmp_path, elastic):
    cluster.settings |= {"workers": 1, "servers": 1, "elastic": elastic, "checkpoint_dir": tmp_path,
                         "heartbeat_timeout": "1h", "peer_timeout": "1h"}
    server = cluster.start("tillite-server", max_readers=2)
    worker = cluster.python(TRAIN + "training = Repeating(step)")
    stalled, killed = (cluster.python(READ + "reading = Repeating(read)") for _ in range(2))
    assert "at most 2 readers" in worker.error_of("tillite.Reader()")
    advances(killed, "reading")
    stalled.kill(signal.SIGSTOP)
    killed.kill()
    server.await_output(r"reader 1 .* died")
    advances(worker, "training")
    worker("job.begin_checkpoint(); job.wait_for_checkpoint(); job.barrier()")
    assert worker("with tillite.Reader() as own: shape = own.table('rows').pull([1]).shape\nshape") == [1, 100]
    stalled.kill(signal.SIGCONT)
    advances(stalled, "reading")
    stalled.kill(signal.SIGSTOP)
    worker("training.stop(); job.close()")
    server.succeed()
    stalled.kill()


def test_a_stalled_reader_does_not_hold_up_the_dropping_of_its_table(cluster):
    cluster.settings |= {"workers": 1, "servers": 1, "heartbeat_timeout": "1h", "peer_timeout": "1h"}
    server = cluster.start("tillite-server")
    worker = cluster.python(TRAIN)
    idle, stalled = cluster.python(READ), cluster.python(READ)
    stalled.begin("pulls = [dense.start_pull() for _ in range(200)]; os.kill(os.getpid(), signal.SIGSTOP)")
    wait_until(lambda: cluster.metrics(server)["ps_reader_pulls_total"], "a pull to begin")
    worker("dense.drop(); rows.push([1], np.ones((1, 100), 'float32'))")
    assert "has been dropped" in idle.error_of("dense.pull()")
    assert idle("rows.row_count()") == 3001
    stalled.kill()


def resident_kib(process):
    with open(f"/proc/{process.pid}/status") as status:
        return int(re.search(r"RssAnon:\s+(\d+)", status.read())[1])


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_readers_from_another_host_leave_nothing_behind(cluster, build, count):
    with Network(hosts=2) as network:
        near, far = network.hosts
        cluster.settings |= {"scheduler": f"{near.address}:7470", "workers": 1, "servers": 1}
        server = cluster.start("tillite-server", host=near, interface=near.interface, max_readers=4)
        worker = cluster.python(TRAIN, host=near)

        def has_only_its_worker():
            page = near.run("tillite", "top", "--prometheus", server.pid)
            return re.findall(r"^tillite_(?:ps_readers|stack_queue_pairs)\S* (\d+)$", page, re.M) == ["0", "2"]

        def pass_by(readers):
            for host in near, far:
                cluster.start(build / "tests/e2e/serving/passing-readers", readers // 2, host=host).succeed(600)
            wait_until(has_only_its_worker, "the readers to be forgotten")
            return resident_kib(server)

        before = pass_by(40)
        assert pass_by(count) - before < 3000
        worker("step(); job.close()")
        server.succeed()


def test_a_reader_on_another_host_is_told_when_the_job_has_no_network_port(cluster):
    with Network(hosts=2) as network:
        near, far = network.hosts
        cluster.settings |= {"scheduler": f"{near.address}:7470", "workers": 1, "servers": 0}
        cluster.python(TRAIN, host=near)
        assert "set `interface`" in cluster.python(host=far).error_of(READ)


def test_a_server_that_waits_for_workers_shows_in_top_and_has_metrics(cluster):
    cluster.settings |= {"workers": 1, "servers": 1}
    server = cluster.start("tillite-server")
    wait_until(lambda: cluster.metrics(server).get("ps_waiting_for_job") == 1, "the metric")
    top = subprocess.run(["tillite", "top", "-i", "10ms", str(server.pid)], capture_output=True, text=True, timeout=60)
    assert re.search("server-0 +waiting for the job's other nodes", top.stdout), top
    cluster.python(TRAIN)
    assert cluster.metrics(server)["ps_waiting_for_job"] == 0
