"""The servers' optimizers against torch.optim, over 100 steps of two workers on two servers."""
import dataclasses
import struct

import numpy as np
import pytest
import torch

from support.jobs import run_job

STEPS, WORKERS, ROWS, ROW_LENGTH = 100, 2, 130, 19
IDS = np.random.default_rng(0).integers(0, 2**64, ROWS, dtype=np.uint64)
TIL_PS_AVERAGE = 1


class RowRule(torch.optim.Optimizer):
    """Plain references for the rules that torch.optim lacks. They change only the rows that are present."""

    def __init__(self, parameters, **settings):
        super().__init__(parameters, settings)
        self.weights = self.param_groups[0]["params"][0].data
        self.linear = torch.zeros_like(self.weights)
        self.squares = torch.full_like(self.weights, settings["initial_accumulator_value"])

    def step(self):
        gradient = self.param_groups[0]["params"][0].grad
        rows = gradient.coalesce().indices()[0] if gradient.is_sparse else torch.arange(ROWS)
        self.weights[rows] = self.update(rows, gradient.to_dense()[rows], **self.param_groups[0])


class RowwiseAdagrad(RowRule):
    def update(self, rows, g, lr, eps, **_):
        self.squares[rows] += (g * g).mean(1, keepdim=True)
        return self.weights[rows] - lr * g / (self.squares[rows].sqrt() + eps)


class Ftrl(RowRule):
    def update(self, rows, g, lr, beta, l1, l2, **_):
        n = self.squares[rows] + g * g
        z = self.linear[rows] + g - (n.sqrt() - self.squares[rows].sqrt()) / lr * self.weights[rows]
        self.squares[rows], self.linear[rows] = n, z
        return -z.sign() * (z.abs() - l1).clamp(min=0) / ((beta + n.sqrt()) / lr + l2)


@dataclasses.dataclass
class Case:
    rule: str
    optimizer: type
    settings: dict
    # "dense"; "sparse", with some rows at each step; or "every row" of a sparse table, where torch has no lazy form.
    table: str = "dense"
    type: str = "float32"
    average: bool = False

    def __str__(self):
        return "-".join([self.rule, self.table.replace(" ", "_"), self.type, *self.settings])


ADAM = dict(betas=(0.8, 0.99), eps=1e-2)
ADAGRAD = dict(lr_decay=0.02, initial_accumulator_value=0.1, eps=1e-3)
ROWWISE = dict(initial_accumulator_value=0.1, eps=1e-3)
FTRL = dict(initial_accumulator_value=0.1, beta=1, l1=3, l2=0.5)
CASES = [
    Case("sgd", torch.optim.SGD, {}, "sparse"),
    Case("adagrad", torch.optim.Adagrad, ADAGRAD, "sparse"),
    Case("adagrad", torch.optim.Adagrad, ADAGRAD | dict(weight_decay=0.1), average=True),
    Case("adam", torch.optim.SparseAdam, ADAM, "sparse", average=True),
    *(Case("adam", torch.optim.Adam, ADAM | dict(weight_decay=0.1), type=kind)
      for kind in ["float32", "float64", "float16", "bfloat16"]),
    *(Case("adam", torch.optim.SparseAdam, ADAM, "sparse", kind) for kind in ["float64", "float16", "bfloat16"]),
    *(case for table in ["dense", "every row"] for case in [
        Case("sgd", torch.optim.SGD, dict(weight_decay=0.1), table),
        Case("sgd", torch.optim.SGD, dict(momentum=0.9, dampening=0.3), table, average=True),
        Case("sgd", torch.optim.SGD, dict(momentum=0.9, nesterov=True, weight_decay=0.1), table),
        Case("adamw", torch.optim.AdamW, ADAM | dict(weight_decay=0.1), table),
    ]),
    *(case for table in ["dense", "sparse"] for case in [
        Case("rowwise_adagrad", RowwiseAdagrad, ROWWISE, table),
        Case("ftrl", Ftrl, FTRL, table),
    ]),
]


def learning_rate(step):
    return 0.05 / (1 + step // 30)


def table_options(case):
    names = dict(lr_decay="learning_rate_decay", initial_accumulator_value="initial_accumulator",
                 eps="epsilon", beta="beta1")
    options = {names.get(name, name): value for name, value in case.settings.items()}
    options |= zip(["beta1", "beta2"], options.pop("betas", []))
    options |= dict(rule=case.rule, type=case.type, learning_rate=learning_rate(0), row_length=ROW_LENGTH,
                    length=ROWS * ROW_LENGTH * (case.table == "dense"), flags=TIL_PS_AVERAGE * case.average)
    return "".join(f"{name} {str(value).lower()}\n" for name, value in options.items())


def record(case, rate, rows, values):
    ids = IDS[[] if case.table == "dense" else rows.numpy()]
    return struct.pack("dQ", rate, len(ids)) + ids.tobytes() + values.view(torch.uint8).numpy().tobytes()


def record_beside_torch(case, folder):
    """Write what the workers are to push, and return where torch ends up with the same gradients."""
    torch.manual_seed(1)
    pushed_type = getattr(torch, case.type)
    state_type = torch.promote_types(pushed_type, torch.float32)
    start = torch.randn(ROWS, ROW_LENGTH).to(pushed_type)
    weights = torch.nn.Parameter(start.to(state_type, copy=True))
    optimizer = case.optimizer([weights], lr=learning_rate(0), **case.settings)
    pushes = [[record(case, 0, torch.arange(ROWS), start)] for _ in range(WORKERS)]
    for step in range(STEPS):
        rows = [torch.randint(ROWS, (40,)) if case.table == "sparse" else torch.arange(ROWS) for _ in range(WORKERS)]
        # In sixteenths, so that a worker's sum of a repeated id's rows is exact in any type.
        values = [(torch.randn(len(some), ROW_LENGTH) * 16).round().div(16).to(pushed_type) for some in rows]
        for rank in range(WORKERS):
            pushes[rank].append(record(case, learning_rate(step), rows[rank], values[rank]))
        scaled = torch.cat(values).to(state_type) / (WORKERS if case.average else 1)
        gradient = torch.sparse_coo_tensor(torch.cat(rows)[None], scaled, weights.shape)
        weights.grad = gradient if case.table == "sparse" else gradient.to_dense()
        optimizer.param_groups[0]["lr"] = learning_rate(step)
        optimizer.step()
    folder.mkdir()
    (folder / "options").write_text(table_options(case))
    for rank in range(WORKERS):
        (folder / f"pushes-{rank}").write_bytes(b"".join(pushes[rank]))
    return weights.detach().to(pushed_type)


@pytest.fixture(scope="module")
def outcomes(build, tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("parity")
    expected = {str(case): record_beside_torch(case, folder / str(case)) for case in CASES}
    run_job([build / "tests/e2e/train/replay", *expected], workers=WORKERS, servers=2, cwd=folder)
    return folder, expected


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_servers_end_where_torch_does(outcomes, case):
    folder, expected = outcomes
    expected = expected[str(case)]
    tolerance = {"float32": 2e-5, "float64": 1e-11, "float16": 1e-3, "bfloat16": 8e-3}[case.type]
    for rank in range(WORKERS):
        result = torch.frombuffer(bytearray((folder / str(case) / f"result-{rank}").read_bytes()), dtype=expected.dtype)
        torch.testing.assert_close(result.view(expected.shape), expected, rtol=tolerance, atol=min(tolerance, 2e-5))
    if case.rule == "ftrl":
        assert 0 < (expected == 0).sum() < expected.numel(), "L1 zeroes some weights and not all"
