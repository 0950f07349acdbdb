"""`./dev demo mlx5`: train through DPDK's mlx5 driver. The arguments are the build folder, then tillite-train's.

It must be the first process of a new PID and mount namespace, so that whatever it makes ends with it.
"""
import os
import signal
import subprocess
import sys

import pytest

from support.jobs import environment
from support.mlx5 import Lab

SHOWN = {"rx_frames": "received", "rx_queue0": "for lcore 0", "rx_queue1": "for lcore 1",
         "rx_out_of_buffer": "dropped at a full ring", "tx_frames": "sent", "tx_gathered_frames": "without a copy"}


def train(lab, arguments):
    network = lab.network(hosts=2)
    server, workers = map(lab.card, network.hosts)
    for card in lab.cards:
        card.hide_speed()
    job = {"scheduler": f"{server.address}:7470", "workers": 2, "servers": 1, "tune": "throughput",
           "failure_dir": "none"}
    print(f"Two hosts with software ConnectX cards: a server with two lcores at {server.address}, and two workers "
          f"that share the port at {workers.address}.", flush=True)
    nodes = [subprocess.Popen(server.command("tillite-server"), env=environment(**job, lcores=2))]
    training = workers.command("tillite-train", *arguments)
    nodes += [subprocess.Popen(training, env=environment(**job, rank=rank)) for rank in range(2)]
    for _ in nodes:
        if os.wait()[1]:
            return 1
    counters = server.counters()
    print("Frames on the server's card:", ", ".join(f"{counters[name]:,} {what}" for name, what in SHOWN.items()))
    print("This shows that the driver and tillite agree. It says nothing of a real card's speed.")
    return int(any(card.counters()["violations"] for card in lab.cards))


def main():
    if os.getpid() != 1:
        sys.exit("Start this with ./dev demo mlx5.")
    # The first process of a namespace ignores the signals that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # `ip netns` keeps its names in /run, and the cards' files go there too.
    subprocess.run(["mount", "-nt", "tmpfs", "demo", "/run"], check=True)
    os.environ["TMPDIR"] = "/run"
    try:
        with Lab(sys.argv[1]) as lab:
            return train(lab, sys.argv[2:])
    except pytest.skip.Exception as reason:
        return str(reason).removeprefix("SKIPPED: ")
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
