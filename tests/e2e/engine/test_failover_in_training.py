"""A link that fails in mid-training changes no result."""
import json
import random
import struct

from support.jobs import Processes, free_address, wait_until

LINKS = "left", "right"


def write_images(folder):
    generator = random.Random(1)
    for name, count in ("train", 1024), ("t10k", 64):
        pixels, labels = generator.randbytes(count * 28 * 28), bytes(number % 10 for number in range(count))
        (folder / f"{name}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + pixels)
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)


def start_training(job, data, checkpoints, hosts=(None, None), addresses=("", "")):
    command = "tillite-train", "--idx", data, "--epochs", 40, "--batch", 64, "--hidden", 64, "--deterministic"
    job.settings |= {"workers": 2, "servers": 1, "checkpoint_dir": checkpoints}
    job.start("tillite-server", host=hosts[0], address=addresses[0])
    for rank in range(2):
        job.start(*command, host=hosts[1], address=addresses[1], rank=rank)


def weights(job, checkpoints):
    for process in job.started:
        process.succeed(timeout=120)
    return [path.read_bytes() for path in sorted(checkpoints.rglob("*.safetensors"))]


def megabytes_sent(host):
    return {link["ifname"]: link["stats64"]["tx"]["bytes"] / 1e6 for link in json.loads(host.ip("-json", "-s", "link"))}


def test_taking_down_one_of_two_links_changes_no_bit_of_the_weights(network, cable, tmp_path):
    write_images(tmp_path)
    with Processes(scheduler=free_address()) as job:
        start_training(job, tmp_path, tmp_path / "undisturbed")
        expected = weights(job, tmp_path / "undisturbed")

    server_host, worker_host = network.hosts
    for name in LINKS:
        cable(name)
    with Processes(scheduler=f"{server_host.address}:7470", interface=",".join(LINKS), token="failover") as job:
        start_training(job, tmp_path, tmp_path / "disturbed", network.hosts, ("198.51.100.1/24", "198.51.100.2/24"))
        wait_until(lambda: sum(megabytes_sent(worker_host).values()) > 10,
                   lambda: "training to begin:\n" + "".join(process.output for process in job.started))
        before = megabytes_sent(worker_host)
        spare, busier = sorted(LINKS, key=before.get)
        worker_host.ip("link", "set", busier, "down")
        assert expected and weights(job, tmp_path / "disturbed") == expected
        assert megabytes_sent(worker_host)[spare] > before[spare] + 10, "training had ended before the link did"
