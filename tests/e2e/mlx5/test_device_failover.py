"""A job with replicas through DPDK's mlx5 driver, on the software device. The worker checks every sum."""
from support.jobs import Processes

LENGTH = 262144


def test_a_server_dies_under_loss_and_comes_back_and_then_the_other_dies(mlx5, build, tmp_path):
    network = mlx5.network(hosts=3)
    *server_cards, worker_card = map(mlx5.card, network.hosts)
    network.drop(percent=1)
    with Processes(scheduler=f"{worker_card.address}:7470", workers=1, servers=2, replicas=2, failover_timeout="30s",
                   failure_dir="none") as job:
        def start_server(rank):
            return job.start("tillite-server", host=server_cards[rank], rank=rank, lcores=2)

        def await_steps():
            worker.await_output(f"^step {worker.output.count('is exact') + 2} is exact", 60)

        scheduler = job.start("tillite-server", "--scheduler-only", host=worker_card)
        first, second = start_server(0), start_server(1)
        worker = job.start(build / "tests/e2e/mlx5/bulk-worker", LENGTH, 0, "plain", tmp_path / "end", host=worker_card)
        await_steps()
        first.kill()
        first.finish()
        await_steps()
        first = start_server(0)
        for shard in range(8):
            scheduler.await_output(f"shard {shard} on server . has a new backup", 60)
        second.kill()
        await_steps()
        (tmp_path / "end").touch()
        for node in worker, first, scheduler:
            node.succeed(60)
    assert network.dropped() > 0
