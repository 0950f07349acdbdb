"""The exceptions. Each message names the cause and, where there is one, the cure."""
import errno
import re


class Error(RuntimeError):
    """Any failure that the library reports."""

    errno: int = 0


class InvalidArgument(Error, ValueError):
    """The call was refused, and the job is unharmed."""


class Timeout(Error):
    """A deadline passed."""


class JobFailed(Error):
    """A node was lost or gave up. Only closing the job is left."""


_CLASSES = {
    errno.EINVAL: InvalidArgument,
    errno.EDOM: InvalidArgument,
    errno.EEXIST: InvalidArgument,
    errno.ETIMEDOUT: Timeout,
    errno.ECONNABORTED: JobFailed,
}


# The library's words for a table's options, and Python's. A Python user never sees the former.
_OPTION_NAMES = {
    "length": "size", "type": "dtype", "rule": "optimizer", "learning_rate": "lr", "learning_rate_decay": "lr_decay",
    "initial_accumulator": "initial_accumulator_value", "epsilon": "eps", "beta1": "betas[0]", "beta2": "betas[1]",
    "initial_mean": "initializer mean", "initial_scale": "initializer spread",
}


def with_python_names(message: str, table: str) -> str:
    """Rename the options in an error about `table`, leaving the table's own name alone."""
    def rename(word: re.Match[str]) -> str:
        return _OPTION_NAMES[word[1]] if word[1] else str(word[2] in ("on", "true"))

    pattern = re.compile(rf"\b({'|'.join(_OPTION_NAMES)})\b|\b(on|off|true|false)(?= but |; give both)")
    return f'"{table}"'.join(pattern.sub(rename, part) for part in message.split(f'"{table}"'))


def from_errno(number: int, message: str) -> Error:
    error = _CLASSES.get(number, Error)(message.replace("til_ps_close()", "Job.close()"))
    error.errno = number
    return error
