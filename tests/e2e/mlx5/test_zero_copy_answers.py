"""A server's answers, which the software card reads straight from the table."""
import collections
import contextlib
import pathlib
import re
import signal
import sys

from support.jobs import Processes

WORKER = pathlib.Path(__file__).with_name("sync_worker.py")
LENGTH = 262144 + 300  # The last packet is short, and ends within a page.
BYTES = 4 * LENGTH


def stack_counters(host, process):
    totals = collections.Counter()
    page = host.run("tillite", "top", "--prometheus", str(process.pid))
    for name, value in re.findall(r"^tillite_stack_(\w+)_total\S* (\d+)$", page, re.M):
        totals[name] += int(value)
    assert totals["tx_bytes"], page
    return totals


@contextlib.contextmanager
def running_job(build, network, card, workers, *arguments, **settings):
    env = {"PYTHONPATH": str(build / "ps/python"), "OMP_NUM_THREADS": "1"}
    with Processes(scheduler=f"{card.address}:7470", workers=workers, servers=1) as job:
        server = job.start("tillite-server", host=card, **settings)
        yield server, [job.start(sys.executable, "-B", WORKER, *map(str, arguments), host=network.hosts[1], env=env,
                                 profile="udp", rank=rank) for rank in range(workers)]


def finish(network, server, workers):
    """Returns the server's counters. No worker may have seen a wrong ICRC."""
    for worker in workers:
        worker.await_output("^done$", timeout=90)
    counters = stack_counters(network.hosts[0], server)
    assert not any(stack_counters(network.hosts[1], worker)["rx_icrc_encapsulated"] for worker in workers)
    for worker in workers:
        worker.kill(signal.SIGUSR1)
    for node in [*workers, server]:
        node.succeed()
    return counters


def test_eight_workers_cost_one_crc_pass_and_no_copy(mlx5, build):
    network, rounds = mlx5.network(), 3
    card = mlx5.card(network.hosts[0])
    with running_job(build, network, card, 8, 1, LENGTH, rounds, lcores=2, tune="throughput") as nodes:
        counters = finish(network, *nodes)
    assert counters["tx_zero_copy_bytes"] == 8 * rounds * BYTES
    assert counters["tx_zero_copy_bytes"] - counters["tx_crc_reused_bytes"] == rounds * BYTES
    assert card.counters()["tx_gathered_frames"] >= 8 * rounds * BYTES // 4096, "the card saw the same"
    assert card.counters()["regions"] == 0, "the tables are deregistered at the end"


def test_sums_are_exact_under_loss_when_each_is_followed_by_a_set(mlx5, build):
    network = mlx5.network()
    card = mlx5.card(network.hosts[0])
    network.drop(2)
    with running_job(build, network, card, 3, 1, LENGTH, 10, "set", tune="latency") as nodes:
        counters = finish(network, *nodes)
    assert counters["tx_zero_copy_bytes"] and counters["roce_adp_retrans"]


def test_a_table_can_be_dropped_under_loss_while_the_card_reads_it(mlx5, build):
    network = mlx5.network()
    card = mlx5.card(network.hosts[0])
    network.drop(2)
    with running_job(build, network, card, 3, 0, LENGTH, 4, "drop", lcores=2, tune="throughput") as (server, workers):
        workers[0].await_output("^done$", timeout=90)
        assert card.counters()["regions"] < 4 * 2, "each table had a region on each lcore; only the port's own remain"
        assert finish(network, server, workers)["tx_zero_copy_bytes"]


def test_tables_beyond_the_ports_regions_are_copied(mlx5, build):
    network, tables, length = mlx5.network(), 70, 16384
    card = mlx5.card(network.hosts[0])
    with running_job(build, network, card, 1, tables, length, 2) as (server, workers):
        counters = finish(network, server, workers)
        copied = len(re.findall("the answers of table .* will be copied: at most", server.output))
    assert 0 < copied < tables
    assert counters["tx_zero_copy_bytes"] == 2 * (tables - copied) * 4 * length
