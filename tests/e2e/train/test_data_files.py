"""Data files that are wrong get an error that names the file and the cause; odd but right ones just work."""
import bz2
import gzip
import subprocess

import numpy as np
import pytest

from support.jobs import run_job
from support.training import IDX_NAMES, accuracy, fashion, idx_bytes, write_idx

IMAGES, LABELS, TEST_IMAGES, TEST_LABELS = IDX_NAMES


def train(*arguments, **options):
    return subprocess.run(["tillite-train", *map(str, arguments)], text=True, capture_output=True, timeout=60,
                          **options)


@pytest.fixture
def data(tmp_path):
    return write_idx(tmp_path / "data", 60, 20)


FAULTS = {
    "missing": (TEST_LABELS, None, "is missing"),
    "empty": (IMAGES, lambda good: b"", "truncated"),
    "short header": (IMAGES, lambda good: good[:10], "truncated"),
    "short data": (IMAGES, lambda good: good[:-1], "promises 47040 bytes of data and it has 47039"),
    "short gzip": (IMAGES, lambda good: gzip.compress(good)[:5000], "truncated"),
    "gzip without its checksum": (LABELS, lambda good: gzip.compress(good)[:-8], "truncated"),
    "wrong gzip checksum": (IMAGES, lambda good: gzip.compress(good)[:-8] + bytes(8), "damaged"),
    "too long": (LABELS, lambda good: good + b"\0", "more than the 60 bytes"),
    "labels for images": (IMAGES, lambda good: idx_bytes(fashion()[1][:60]), "holds labels, not images"),
    "images for labels": (LABELS, lambda good: idx_bytes(fashion()[0][:60]), "holds images, not labels"),
    "another set's labels": (LABELS, lambda good: idx_bytes(fashion()[3][:20]), "has 20 labels"),
    "another set's images": (TEST_IMAGES, lambda good: idx_bytes(fashion()[2][:20, :14]), "different data sets"),
    "negative label": (LABELS, lambda good: idx_bytes(np.full(60, -1, "i1")), "the label -1"),
    "not a number": (IMAGES, lambda good: idx_bytes(np.full((60, 784), np.nan, "f4")), "example 1 holds nan"),
    "no examples": (IMAGES, lambda good: idx_bytes(fashion()[0][:0]), "no examples"),
    "huge count": (IMAGES, lambda good: good[:4] + b"\xff" * 4 + good[8:], "truncated"),
    "huge sizes": (IMAGES, lambda good: good[:4] + b"\xff" * 12 + good[16:], "impossible sizes"),
    "bzip2": (IMAGES, bz2.compress, "bunzip2"),
    "web page": (IMAGES, lambda good: b"<!DOCTYPE html>", "web page"),
    "text": (LABELS, lambda good: b"1,2,3\n", "not an IDX file"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_idx_file_is_named_with_the_cause(data, fault):
    name, spoil, cause = FAULTS[fault]
    if spoil:
        (data / name).write_bytes(spoil((data / name).read_bytes()))
    else:
        (data / name).unlink()
    result = train("--idx", data)
    assert result.returncode == 1 and str(data / name) in result.stderr and cause in result.stderr, result.stderr


def test_idx_files_of_any_type_and_usual_name_give_the_same_training(data):
    def outcome():
        result = train("--idx", data, "--batch", 10)
        return accuracy(result.stdout), [line.split()[5] for line in result.stdout.splitlines() if "loss" in line]

    expected = outcome()
    for name in IDX_NAMES:
        (data / name).unlink()
    arrays = [array[:count] for array, count in zip(fashion(), [60, 60, 20, 20])]
    (data / "train-images.idx3-ubyte").write_bytes(idx_bytes(arrays[0].astype("f4").reshape(60, -1)))
    (data / "train-images.idx3-ubyte.gz").write_bytes(b"the plain file is preferred")
    (data / "emnist-digits-train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(arrays[1].astype("i4"))))
    (data / "TEST-IMAGES-IDX3-UBYTE").write_bytes(idx_bytes(arrays[2].astype("i2")))
    (data / "t10k_labels.idx").write_bytes(idx_bytes(arrays[3].astype("f8")))
    assert outcome() == expected
    (data / LABELS).write_bytes(idx_bytes(arrays[1]))
    assert "two files of training labels" in train("--idx", data).stderr


def test_a_bad_line_that_one_worker_meets_ends_the_whole_job_with_its_place(tmp_path):
    (tmp_path / "train").write_text("1 1:1\n0 2:1\n" * 600 + "1 1:1\n0 2:oops\n")
    (tmp_path / "test").write_text("1 1:1\n")
    job = run_job(["tillite-train", "--libsvm", tmp_path / "train", "--test", tmp_path / "test"], 2, check=False)
    assert job.returncode != 0 and f'{tmp_path}/train:1202: "2:oops"' in job.output


@pytest.mark.parametrize("arguments, status, words", [
    ([], 2, "either --idx"),
    (["--libsvm", "a"], 2, "needs --test"),
    (["--idx"], 2, "--idx needs a value"),
    (["--idx", "a", "b"], 2, '"b" belongs to no option'),
    (["--idx", "a", "--epochs", "-1"], 2, "--epochs takes a whole number"),
    (["--idx", "a", "--learning-rate=nan"], 2, "--learning-rate takes a number"),
    (["--idx", "a", "--epocs", "1"], 2, "--epochs"),
    (["--idx", "/no/such"], 1, "/no/such: No such file"),
    (["--libsvm", "/no/such", "--test", "/dev/null"], 1, "/no/such: No such file"),
    (["--libsvm", "/", "--test", "/dev/null"], 1, "Is a directory"),
    (["--libsvm", "/dev/stdin", "--test", "/dev/null"], 1, "not a pipe"),
])
def test_a_wrong_command_line_is_explained(arguments, status, words):
    result = train(*arguments, input="0\n1\n")
    assert result.returncode == status and words in result.stderr, result.stderr
