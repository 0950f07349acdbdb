"""Rewrite pages from what `tillite-bench all --save FILE` wrote: publish.py FILE PAGE...

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is "headline", "machine", "targets", "missed",
or a suite followed by any of its cases or metrics. The plots go beside the first page.
"""
import json
import math
import pathlib
import re
import sys
from typing import Any, Iterable, Iterator

Row = dict[str, Any]
Headline = tuple[str, str, str, str, tuple[str, ...]]  # A title, suite, case, metric and peers.

COLOURS = {"tillite": "#c2410c", "zeromq": "#1d4ed8", "tcp": "#047857", "link": "#374151", "jitter": "#9ca3af"}
NAMES = {"zeromq": "ZeroMQ", "tcp": "busy-polled TCP", "gloo": "Gloo", "mpi": "Open MPI on TCP",
         "mpi-shm": "Open MPI on shared memory", "redis": "Redis"}
ACROSS_A_NETWORK: list[Headline] = [
    ("64-byte push-pull, median, µs", "network", "64B", "p50", ("zeromq", "tcp")),
    ("4 MiB push, Gbit/s", "network", "4MiB@1500", "Gbit/s", ("tcp",)),
    ("4 MiB push at MTU 4200, Gbit/s", "network", "4MiB@4200", "Gbit/s", ("tcp",)),
    ("64 KiB allreduce from PyTorch, µs", "network", "allreduce-64KiB", "p50", ("gloo",)),
    ("4 MiB allreduce from PyTorch, µs", "network", "allreduce-4MiB", "p50", ("gloo",)),
    ("25 MiB allreduce from PyTorch, µs", "network", "allreduce-25MiB", "p50", ("gloo",)),
    ("DDP training, samples a second", "network", "ddp", "samples/s", ("gloo",)),
    ("A recommender with 26 tables, samples a second", "recommender", "26-tables", "samples/s", ("gloo",)),
    ("Serving rows, keys a second", "recommender", "lookup", "keys/s", ("redis",)),
]
WITHIN_A_HOST: list[Headline] = [
    ("64-byte push-pull, median, µs", "latency", "64B", "p50", ("zeromq", "tcp")),
    ("The same, open-loop p99 of a typical 0.1 s, µs", "latency", "64B", "p99", ("zeromq", "tcp")),
    ("The same, with every stall of the machine, µs", "latency", "64B", "pooled-p99", ("zeromq", "tcp")),
    ("64-byte requests a second", "rate", "64B", "requests/s", ("zeromq", "tcp")),
    ("4 MiB push, Gbit/s", "dense", "4MiB", "Gbit/s", ("zeromq", "tcp")),
    ("Embedding keys a second", "sparse", "1024x16", "keys/s", ("zeromq", "tcp")),
    ("4 MiB allreduce, µs", "allreduce", "4MiB", "p50", ("gloo", "mpi", "mpi-shm")),
    ("DDP training, samples a second", "train", "ddp", "samples/s", ("gloo",)),
]
SIZES = {"KiB": 2**10, "MiB": 2**20}


def number(value: float) -> str:
    """Three significant digits."""
    if abs(value) >= 1e6:
        return f"{value / 1e6:.3g} M"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell(row: Row) -> str:
    spread = f" ({number(row['low'])}–{number(row['high'])})" if row["rounds"] > 1 else ""
    return "—" if row["value"] is None else number(row["value"]) + spread


def table(head: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(line) + " |" for line in [head, ["---"] * len(head), *lines])


def figures_table(rows: list[Row]) -> str:
    """A line for each case and metric, and a column for each system."""
    systems = list(dict.fromkeys(row["system"] for row in rows))
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        unit = "µs" if row["unit"] == "us" else row["unit"]
        metric = row["metric"] + ("" if unit in row["metric"] or unit == "ratio" else f", {unit}")
        lines.setdefault((row["case"], metric), {})[row["system"]] = cell(row)
    return table(["Case", "Metric", *(f"`{system}`" for system in systems)],
                 ([*key, *(cells.get(system, "") for system in systems)] for key, cells in lines.items()))


def near_or_else_far(rows: list[Row]) -> list[Row]:
    """A case's far rounds are shown only if some system has no near ones."""
    near = {(row["case"], row["system"]) for row in rows}
    lacking = {row["case"] for row in rows if (row["case"].removesuffix("/far"), row["system"]) not in near}
    return [row for row in rows if not row["case"].endswith("/far") or row["case"] in lacking]


def headline_lines(run: list[Row], headlines: list[Headline]) -> Iterator[list[str]]:
    figures = {(row["suite"], row["case"], row["metric"], row["system"]): row["value"] for row in run if "suite" in row}
    for title, suite, case, metric, peers in headlines:
        for suffix, remark in (("", ""), ("/far", " (cores far apart)")):
            values = [figures.get((suite, case + suffix, metric, system), 0) for system in ("tillite", *peers)]
            if all(values):
                ours, *theirs = values
                leads = [ours / value if "/s" in metric else value / ours for value in theirs]
                yield [title + remark, number(ours),
                       "; ".join(f"{NAMES[peer]}: {number(value)} ({number(lead)}×)"
                                 for peer, value, lead in zip(peers, theirs, leads))]
                break


def headline(run: list[Row]) -> str:
    sides = (("Across a network", ACROSS_A_NETWORK), ("Within a host", WITHIN_A_HOST))
    lines = [line for title, side in sides for line in ([f"**{title}**", "", ""], *headline_lines(run, side))]
    return (table(["", "tillite", "Peers (tillite's lead; under 1× is a loss)"], lines)
            + f"\n\nOn {run[0]['machine']}. There is no NIC. The network is a veth pair between two namespaces, at MTU "
            "1500 unless it says otherwise, and tillite uses the `udp` profile with no privilege. Within a host, "
            "tillite's frames cross shared memory, and the peers' cross loopback unless it says otherwise.")


def shown_targets(run: list[Row]) -> list[Row]:
    """Far rounds have a target of their own, only to lead ZeroMQ, which is shown if it is missed."""
    return [row for row in run if "target" in row
            and not (row["met"] and "/far:" in row["target"] and row["wanted"] == "at least 1")]


def missed_targets(targets: list[Row]) -> str:
    missed = [verdict(row)[:3] for row in targets if not row["met"]]
    count = f"Targets met: {len(targets) - len(missed)} of {len(targets)}."
    return count + "\n\n" + table(["Target", "Wanted", "Measured"], missed) if missed else count


def verdict(row: Row) -> list[str]:
    if row["measured"] is None:
        return [row["target"], row["wanted"], "—", "**not measured**"]
    return [row["target"], row["wanted"], number(row["measured"]), "met" if row["met"] else "**missed**"]


def section(name: str, run: list[Row]) -> str:
    rows = [row for row in run if "suite" in row]
    if name == "headline":
        return headline(run)
    if name == "machine":
        return f"Measured on {run[0]['machine']}."
    if name == "targets":
        return table(["Target", "Wanted", "Measured", ""], map(verdict, shown_targets(run)))
    if name == "missed":
        return missed_targets(shown_targets(run))
    suite, *words = name.split()
    rows = [row for row in rows if row["suite"] == suite]
    cases = {row["case"].removesuffix("/far") for row in rows}.intersection(words)
    metrics = {row["metric"] for row in rows}.intersection(words)
    rows = [row for row in rows if (not cases or row["case"].removesuffix("/far") in cases)
            and (not metrics or row["metric"] in metrics)]
    if not rows or set(words) - cases - metrics:
        sys.exit(f"the run has no figures for {name}, so it is not published; run every suite, with none skipped")
    return figures_table(near_or_else_far(rows))


def new_picture() -> Any:
    from matplotlib import figure, rcParams

    rcParams.update({"svg.hashsalt": "tillite", "svg.fonttype": "none"})
    return figure.Figure(figsize=(7, 3.8), layout="constrained")


def save(picture: Any, path: pathlib.Path, columns: int) -> None:
    from matplotlib import ticker

    axes, = picture.axes
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.3)
    picture.legend(loc="upper center", ncols=columns, frameon=False)
    axes.set_title(" ", pad=16 * math.ceil(len(axes.lines) / columns))
    picture.savefig(path, metadata={"Date": None})


def plot_load(path: pathlib.Path, rows: list[Row]) -> None:
    """Each system's shares of its own capacity are placed at the rates that they stand for."""
    from matplotlib import ticker

    picture = new_picture()
    axes = picture.subplots()
    # Of a system's near and far figures, the near ones come last and so replace the others.
    rows = sorted(rows, key=lambda row: not row["case"].endswith("/far"))
    for system, colour in COLOURS.items():
        own = {row["metric"]: row["value"] for row in rows if row["system"] == system}
        for quantile, style in (("p50", "o-"), ("p99", ".--")):
            points = sorted((own["capacity"] * int(share[1]) / 100, value) for metric, value in own.items()
                            if (share := re.fullmatch(rf"{quantile}@(\d+)%", metric)))
            if points:
                axes.plot(*zip(*points), style, color=colour, label=f"{system} {quantile}")
    axes.set(xlabel="offered requests a second, at 10% to 90% of each system's capacity", xscale="log",
             ylabel="answered within (µs)", yscale="log")
    axes.xaxis.set_major_formatter(ticker.EngFormatter())
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    save(picture, path, 3)


def plot(path: pathlib.Path, points: list[tuple[float, str, Row]], x_label: str, y_label: str, y_scale: str) -> None:
    """Each point is a place on the x axis, its label there, and a row."""
    picture = new_picture()
    axes = picture.subplots()
    for system, colour in COLOURS.items():
        own = [(x, row["value"], row["low"], row["high"]) for x, _, row in points if row["system"] == system]
        if own:
            xs, values, lows, highs = zip(*own)
            axes.plot(xs, values, "o-" if system in ("tillite", "zeromq", "tcp") else ".--", color=colour, label=system)
            axes.fill_between(xs, lows, highs, color=colour, alpha=0.12, linewidth=0)
    ticks = {x: label for x, label, _ in points}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlabel=x_label, ylabel=y_label, yscale=y_scale)
    save(picture, path, len(COLOURS))


def draw_plots(run: list[Row], folder: pathlib.Path) -> None:
    folder.mkdir(exist_ok=True)
    latencies, throughputs = [], []
    for row in run:
        if row.get("suite") == "latency" and row["case"] == "64B" and re.match(r"open-|p9", row["metric"]):
            percent = row["metric"].rpartition("p")[2]
            latencies.append((-math.log10(100 - float(percent)), f"{percent}%", row))
        elif row.get("suite") in ("dense", "sizes") and (size := re.fullmatch(r"(\d+)(.iB)", row["case"])):
            throughputs.append((math.log2(int(size[1]) * SIZES[size[2]]), f"{size[1]} {size[2]}", row))
    plot(folder / "latency.svg", latencies, "share of open-loop 64-byte push-pulls", "answered within (µs)", "log")
    throughputs.sort(key=lambda point: point[0])
    plot(folder / "throughput.svg", throughputs, "size of a push, one at a time", "Gbit/s", "linear")
    if loads := [row for row in run if row.get("suite") == "load"]:
        plot_load(folder / "load.svg", loads)


def refreshed(text: str, run: list[Row]) -> str:
    def marked_section(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{section(match[1], run)}\n\n<!-- end -->"

    return re.sub(r"<!-- (?!end)(.+?) -->\n.*?<!-- end -->", marked_section, text, flags=re.S)


def main(saved: pathlib.Path, pages: list[pathlib.Path]) -> None:
    run = [json.loads(line) for line in saved.read_text().splitlines()]
    if run[0]["short"] or run[0].get("narrowed") or any(row.get("wrong") for row in run):
        sys.exit(f"{saved} has wrong results or is from a run with --short, --case or --system, so it is not published")
    texts = [refreshed(page.read_text(encoding="utf-8"), run) for page in pages]
    draw_plots(run, pages[0].parent / "plots")
    for page, text in zip(pages, texts):
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(pathlib.Path(sys.argv[1]), [pathlib.Path(page) for page in sys.argv[2:]])
