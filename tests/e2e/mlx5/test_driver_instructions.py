"""What a packet costs an lcore, the real driver's instructions included and the software device's left out."""
import json
import os
import pathlib
import re

from support.instructions import callgrind, compare_with_record, count

RECORD = pathlib.Path(__file__).with_name("instructions.json")
ROWS = {"in-and-summed": "In, and summed", "out-copied": "Out, copied", "out-zero-copy": "Out, without a copy"}
# The payload; the Ethernet, IPv4, UDP and transport headers; the ICRC and FCS; the preamble and the gap.
WIRE_BITS = 8 * (4096 + 54 + 8 + 20)
INSTRUCTIONS_A_SECOND = 7.5e9


def test_instructions_for_a_packet_in_and_out_are_as_recorded(mlx5, build, tmp_path):
    near, far = mlx5.network().hosts
    far.run("ip", "-batch", "-", input="link set eth0 down\nlink set eth0 name eth1\nlink set eth1 up")
    # One process drives both hosts' cards, so one /sys shows both.
    card = mlx5.card(near)
    card.sysfs.add_function("0000:3c:00.0", json.loads(far.ip("-json", "link", "show", "eth1"))[0])
    card.sysfs.add_rdma_device("0000:3c:00.0", "mlx5_1", roce=False)
    counts = count(tmp_path / "out", card.command(
        "env", "TILLITE_TUNE=throughput", "TILLITE_MEMORY=160M", "TILLITE_PEER_TIMEOUT=100s",
        *callgrind(tmp_path / "out", "--collect-atstart=no", "--toggle-collect=counted_pass"),
        build / "tests/e2e/mlx5/fixed-traffic", f"/run/netns/{near.name}", "eth0", f"/run/netns/{far.name}", "eth1"))
    assert card.counters()["tx_gathered_frames"] >= 2048 and card.counters()["rx_compressed"] >= 5120
    compare_with_record(build, RECORD, {name: round(value) for name, value in counts.items()})


def test_the_published_estimates_follow_from_the_record(root):
    table = "| Packet | Instructions | Cores for 100 Gbit/s | Cores for 400 Gbit/s |\n| --- | --- | --- | --- |\n"
    for name, instructions in json.loads(RECORD.read_text())["instructions"].items():
        cores = [f"{rate / WIRE_BITS * instructions / INSTRUCTIONS_A_SECOND:.1f}" for rate in (100e9, 400e9)]
        table += f"| {ROWS[name]} | {instructions:,} | {' | '.join(cores)} |\n"
    page = root / "docs/mlx5-device.md"
    if os.environ.get("RECORD_INSTRUCTIONS"):
        page.write_text(re.sub(r"\| Packet \| Instructions .*\n(\|.*\n)*", table, page.read_text()))
    assert table in page.read_text(), "run ./dev record"
