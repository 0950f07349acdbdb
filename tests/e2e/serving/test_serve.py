"""`tillite-server --serve`."""
import re
import shutil
import signal

import pytest
from support.jobs import free_address, wait_until
from support.netns import Network

# A checkpoint holds one value throughout, which is its number unless the test has removed some.
TRAIN = """
job = tillite.Job(scheduler="", workers=1, servers=0, rank=0)
rows = tillite.SparseTable(job, "rows", 100, optimizer=tillite.Adam(0.1), initializer=-1)
dense = tillite.DenseTable(job, "dense", (1000, 100), optimizer=tillite.Adagrad(0.1, rowwise=True))
value = 0
def save():
    global value
    value += 1
    rows.set(IDS, np.full((len(IDS), 100), value, "float32"))
    dense.set(np.full((1000, 100), value, "float32"))
    job.checkpoint()
    return value
"""
READ = """
reader = tillite.Reader()
rows, dense = reader.table("rows"), reader.table("dense")
def read():
    first, second = the_value(rows.pull(IDS)), the_value(dense.pull())
    return first if first == second else None
"""


@pytest.fixture
def folder(cluster, tmp_path):
    cluster.settings["checkpoint_dir"] = tmp_path / "saved"
    return tmp_path / "saved"


def serve(cluster, **settings):
    return cluster.start("tillite-server", "--serve", **settings)


def await_value(reader, value):
    wait_until(lambda: reader("read()") == value, f"checkpoint {value} to be served", 60)


def test_servers_follow_a_job_that_prunes_its_folder_and_no_pull_mixes_two_checkpoints(cluster, folder):
    servers = [serve(cluster, servers=2, rank=rank, lcores=2 - rank) for rank in range(2)]
    servers[0].await_output("waiting for a checkpoint")
    reader = cluster.python()
    assert "holds no usable checkpoint" in reader.error_of(READ)
    assert cluster.metrics(servers[0])["ps_served_checkpoint"] == 0
    assert "takes only readers" in reader.error_of("tillite.Job(servers=2)")

    trainer = cluster.python(TRAIN + "save()", checkpoint_keep=1)
    reader(READ + "reading = Repeating(read)")
    stalled = cluster.python(READ + "reading = Repeating(read)")
    stalled.kill(signal.SIGSTOP)
    trainer("saving = Repeating(save)")
    wait_until(lambda: reader("reading.count() and len(reading.seen - {None})") >= 4, "four checkpoints", 120)
    last = trainer("saving.stop(); value")
    await_value(reader, last)
    reader("reading.stop()")
    stalled.kill()
    assert reader("the_value(rows.pull(IDS + 1))") == -1
    assert re.search('no table "other"; it has "dense", "rows"', reader.error_of("reader.table('other')"))

    figures = [cluster.metrics(server) for server in servers]
    assert [each["ps_served_checkpoint"] for each in figures] == [last, last]
    assert sum(each["ps_table_bytes"] for each in figures) < 1.2 * 4 * 100 * (3000 + 1000), "no optimizer state"
    top = cluster.start("tillite", "top", "-i", "10ms", servers[1].pid).succeed()
    assert f"server-1 serves checkpoint {last}," in top
    assert "skipping" not in servers[0].output

    for number in signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT:
        for server in servers:
            server.kill(number)
    for server in servers:
        server.succeed()
    assert "JobFailed" in reader.error_of("while True: read()")


def test_a_damaged_checkpoint_is_skipped_until_it_is_repaired(cluster, folder, tmp_path):
    trainer = cluster.python(TRAIN + "save(), save(), save()", checkpoint_keep=10)
    shard = folder / "checkpoint-000002/shard-0000.safetensors"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:])
    (folder / "checkpoint-000003/manifest.json").write_text("{")
    server = serve(cluster)
    reader = cluster.python(READ)
    assert reader("read()") == 1
    assert re.search(r"skipping checkpoint 3: .*manifest.json(?s:.*)skipping checkpoint 2: .*checksum", server.output)
    assert cluster.metrics(server)["ps_skipped_checkpoints_total"] == 2

    shard.write_bytes(whole)
    await_value(reader, 2)
    await_value(reader, trainer("save()"))
    shutil.move(folder / "checkpoint-000004", tmp_path)
    await_value(reader, 2)

    trainer("job.close()")
    folder.rename(tmp_path / "earlier")
    trainer("job = tillite.Job(scheduler=''); tillite.SparseTable(job, 'rows', 5, initializer=7); job.checkpoint()")
    server.await_output(r"serving checkpoint 4(?s:.*)serving checkpoint 1,")
    assert "open it again" in reader.error_of("rows.pull([1])") and "open it again" in reader.error_of("dense.pull()")
    assert reader("reader.table('rows').pull([1]).tolist()") == [[7] * 5]
    server.kill(signal.SIGTERM)
    server.succeed()


@pytest.mark.parametrize("incremental", ["off", "on"])
def test_tables_with_every_option_are_served_as_the_job_reads_them(cluster, folder, incremental):
    trainer = cluster.python("""
job = tillite.Job(scheduler="", workers=1, servers=0, rank=0)
options = {"plain": {}, "half": {"dtype": "float16"}, "narrow": {"storage": "bfloat16"},
           "expiring": {"expire_after": 3}, "admitting": {"admit_after": 2},
           "bounded": {"memory_limit": "64K", "evict": True},
           "all": {"storage": "bfloat16", "expire_after": 3, "admit_after": 2, "consistency": "async"}}
tables = [tillite.SparseTable(job, name, 8, optimizer=tillite.Adam(0.1), initializer=tillite.Normal(0, 1), **each)
          for name, each in options.items()]
def train(steps):
    for step in steps:
        ids = IDS[10 * step:][:2000 if step < 2 else 30]
        for table in tables:
            table.push(ids, np.full((len(ids), 8), step + 1, table.dtype))
            table.delete(IDS[1000 + step:][:1])
    job.checkpoint()
    return {table.name: table.pull(IDS, create=False).tobytes().hex() for table in tables}
""", checkpoint_incremental=incremental)
    server = serve(cluster, lcores=3)
    reader = cluster.python("reader = tillite.Reader()")
    for number, steps in enumerate(("range(2)", "range(2, 4)", "range(4, 9)"), 1):
        expected = trainer(f"train({steps})")
        server.await_output(f"serving checkpoint {number},")
        for name, rows in expected.items():
            assert reader(f"reader.table({name!r}).pull(IDS).tobytes().hex() == {rows!r}"), (number, name)
    assert ('"parent"' in (folder / "checkpoint-000003/manifest.json").read_text()) == (incremental == "on")
    assert reader("reader.table('plain').row_count()") == trainer("tables[0].row_count()")
    assert reader("reader.table('plain').ids().tolist()") == trainer("tables[0].ids().tolist()")
    assert "counters" not in reader.error_of("reader.table('other')")


def test_a_reader_on_another_host_needs_only_the_scheduler_setting(cluster, folder):
    cluster.python(TRAIN + "save()")
    with Network(hosts=2) as network:
        near, far = network.hosts
        cluster.settings["scheduler"] = f"{near.address}:7470"
        serve(cluster, host=near, lcores=2)
        reader = cluster.python(READ, host=far)
        assert reader("read()") == 1 and "udp profile" in reader.output


def test_what_cannot_be_served_is_refused_by_name(cluster, tmp_path, root):
    (tmp_path / "file").touch()
    one = root / "tests/unit/checkpoint/fixtures/version-1/checkpoint-000001"
    for folder, status, cause in ("", 2, "needs --checkpoint-dir"), (tmp_path / "file", 1, "Not a directory"), \
            (one, 1, "is one checkpoint"):
        server = serve(cluster, checkpoint_dir=folder, scheduler=free_address())
        assert server.finish() == status and cause in server.output, server.output
