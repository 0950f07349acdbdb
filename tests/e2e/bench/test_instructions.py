"""A slowdown is caught without timing: callgrind counts the instructions of fixed work. `./dev record` updates them."""
import pathlib

from support.instructions import callgrind, compare_with_record, count


def test_instructions_per_request_and_packet_are_as_recorded(build, tmp_path):
    def run(name, *options):
        return count(tmp_path / name, [*callgrind(tmp_path / name, *options), build / "tests/e2e/bench/fixed-work"])

    both, server = run("both"), run("server", "--collect-atstart=no", "--toggle-collect=in_memory_server_pass")
    counts = {f"server, {name}": round(server[name]) for name in both}
    counts |= {f"worker, {name}": round(both[name] - server[name]) for name in both}
    compare_with_record(build, pathlib.Path(__file__).with_name("instructions.json"), counts)
