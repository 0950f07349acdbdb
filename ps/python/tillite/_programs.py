"""The wheel's commands, which hand over to the programs inside the package."""
import os
import signal
import sys


def _execute(name: str) -> None:
    path = os.path.join(os.path.dirname(__file__), "native", "bin", name)
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(path, [path, *sys.argv[1:]])


def tillite() -> None:
    _execute("tillite")


def server() -> None:
    _execute("tillite-server")
