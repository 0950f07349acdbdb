"""What a table does with a push, and what it holds before the first. Names and defaults are torch.optim's."""
from __future__ import annotations

from dataclasses import dataclass
from typing import Union


class Optimizer:
    """The base of the rules below."""

    def _fields(self) -> tuple[float, ...]:
        raise NotImplementedError


def _fields(rule: int, lr: float = 0, *, nesterov: bool = False, momentum: float = 0, dampening: float = 0,
            weight_decay: float = 0, lr_decay: float = 0, accumulator: float = 0,
            betas: tuple[float, float] = (0, 0), eps: float = 0, l1: float = 0, l2: float = 0) -> tuple[float, ...]:
    """In the order of struct til_ps_optimizer."""
    return (rule, nesterov, lr, momentum, dampening, weight_decay, lr_decay, accumulator, *betas, eps, l1, l2)


@dataclass(frozen=True)
class Sum(Optimizer):
    """Add what is pushed to the values."""

    def _fields(self) -> tuple[float, ...]:
        return _fields(0)


@dataclass(frozen=True)
class Assign(Optimizer):
    """Replace the values with what is pushed: in a sync table, with the round's sum."""

    def _fields(self) -> tuple[float, ...]:
        return _fields(1)


@dataclass(frozen=True)
class Mean(Optimizer):
    """Replace the values with the round's mean."""

    def _fields(self) -> tuple[float, ...]:
        return _fields(2)


@dataclass(frozen=True)
class SGD(Optimizer):
    lr: float
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    def _fields(self) -> tuple[float, ...]:
        return _fields(3, self.lr, momentum=self.momentum, dampening=self.dampening, weight_decay=self.weight_decay,
                       nesterov=self.nesterov)


@dataclass(frozen=True)
class Adagrad(Optimizer):
    lr: float = 0.01
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10
    rowwise: bool = False
    """Keep one accumulator for each row."""

    def _fields(self) -> tuple[float, ...]:
        return _fields(5 if self.rowwise else 4, self.lr, lr_decay=self.lr_decay, weight_decay=self.weight_decay,
                       accumulator=self.initial_accumulator_value, eps=self.eps)


@dataclass(frozen=True)
class Adam(Optimizer):
    """On a sparse table, torch.optim.SparseAdam."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0

    def _fields(self) -> tuple[float, ...]:
        return _fields(6, self.lr, betas=self.betas, eps=self.eps, weight_decay=self.weight_decay)


@dataclass(frozen=True)
class AdamW(Adam):
    weight_decay: float = 0.01

    def _fields(self) -> tuple[float, ...]:
        return _fields(7, self.lr, betas=self.betas, eps=self.eps, weight_decay=self.weight_decay)


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-proximal; `lr` is its alpha."""

    lr: float = 0.01
    beta: float = 1
    l1: float = 1
    l2: float = 0
    initial_accumulator_value: float = 0

    def _fields(self) -> tuple[float, ...]:
        return _fields(8, self.lr, betas=(self.beta, 0), l1=self.l1, l2=self.l2,
                       accumulator=self.initial_accumulator_value)


@dataclass(frozen=True)
class Uniform:
    low: float = 0
    high: float = 1


@dataclass(frozen=True)
class Normal:
    mean: float = 0
    std: float = 1


Initializer = Union[float, Uniform, Normal]
"""A number is a constant."""


def initializer_fields(initializer: Initializer) -> tuple[int, float, float]:
    if isinstance(initializer, Uniform):
        return 1, (initializer.low + initializer.high) / 2, (initializer.high - initializer.low) / 2
    if isinstance(initializer, Normal):
        return 2, initializer.mean, initializer.std
    if not hasattr(initializer, "__float__"):
        raise TypeError(f"the initializer is {initializer!r}; it must be a number, tillite.Uniform or tillite.Normal")
    return 0, initializer, 0
