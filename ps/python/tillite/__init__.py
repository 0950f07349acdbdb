"""A parameter server and collectives over RoCEv2, for NumPy arrays and PyTorch tensors. See also tillite.torch."""
from . import _core
from ._attached import RandomState
from .checkpoint import Rows, read_checkpoint, read_state
from .errors import Error, InvalidArgument, JobFailed, Timeout
from .group import Group
from .job import Job
from .options import FTRL, SGD, Adagrad, Adam, AdamW, Assign, Mean, Normal, Optimizer, Sum, Uniform
from .reader import Reader
from .request import Request
from .table import DenseTable, SparseTable, Table

__version__ = _core.version
__all__ = [
    "Adagrad", "Adam", "AdamW", "Assign", "DenseTable", "Error", "FTRL", "Group", "InvalidArgument", "Job", "JobFailed",
    "Mean", "Normal", "Optimizer", "RandomState", "Reader", "Request", "Rows", "SGD", "SparseTable", "Sum", "Table",
    "Timeout", "Uniform", "read_checkpoint", "read_state",
]
