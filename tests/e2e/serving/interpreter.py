"""Runs each line of its input, which is Python source as a JSON string, and prints the outcome."""
import ast
import json
import os  # noqa: F401 (for the tests)
import signal  # noqa: F401 (for the tests)
import sys
import threading
import traceback

import numpy as np
import tillite

IDS = np.arange(3000, dtype=np.uint64) * 7919


class Repeating(threading.Thread):
    """Calls a function again and again, and collects what it returns."""

    def __init__(self, function):
        super().__init__(daemon=True)
        self.function, self.calls, self.seen, self.error, self.stopping = function, 0, set(), None, False
        self.start()

    def run(self):
        try:
            while not self.stopping:
                self.seen.add(self.function())
                self.calls += 1
        except BaseException as error:
            self.error = error

    def count(self):
        if self.error:
            raise self.error
        return self.calls

    def stop(self):
        self.stopping = True
        self.join()
        return self.count()


def the_value(values):
    assert values.min() == values.max(), f"one pull mixed {np.unique(values)}"
    return float(values.flat[0])


def check_rows_are_whole(rows):
    assert (rows == rows[:, :1]).all(), "a row is torn"


def run(code):
    tree = ast.parse(code)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None, lineno=1, col_offset=0)
    exec(compile(tree, "<test>", "exec"), globals())
    return eval(compile(ast.Expression(last), "<test>", "eval"), globals())


print("tillite", tillite.__version__, flush=True)
for number, line in enumerate(sys.stdin, 1):
    try:
        outcome = {"value": run(json.loads(line))}
    except Exception as raised:
        traceback.print_exc()
        outcome = {"error": f"{type(raised).__name__}: {raised}"}
    sys.stdout.write(f"\noutcome {number}: {json.dumps(outcome, default=repr)}\n")
    sys.stdout.flush()
