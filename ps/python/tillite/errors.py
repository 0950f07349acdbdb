"""The exceptions. Each message names the cause and, where there is one, the cure."""
import errno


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


def from_errno(number: int, message: str) -> Error:
    error = _CLASSES.get(number, Error)(message)
    error.errno = number
    return error
