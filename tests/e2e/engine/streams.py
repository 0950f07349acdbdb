"""Ending the checked streams of the `peers` fixture, and reading their counters."""
import re


def finish(server, *clients):
    """Every word must have arrived, once and in order. Returns the server's report."""
    sent = sum(client.report()["words"] for client in clients)
    seen = server.report()
    assert (sum(seen["words"]), seen["wrong"]) == (sent, 0)
    return seen


def metric(host, peer, name):
    """The sum over all labels, as `tillite top` shows it."""
    page = host.run("tillite", "top", "--prometheus", peer.pid)
    values = re.findall(rf"^tillite_{name}(?:{{.*}})? (\S+)$", page, re.MULTILINE)
    assert values, f"there is no metric {name}"
    return sum(map(float, values))
