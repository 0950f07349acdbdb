"""tillite-train on LIBSVM files, beside liblinear."""
import gzip
import re
import subprocess

import numpy as np
import pytest

from support.jobs import run_job
from support.training import accuracy, exported, write_libsvm

SANDAL, SNEAKER, ANKLE_BOOT, T_SHIRT, SHIRT = 5, 7, 9, 0, 6


def liblinear_accuracy(train, test):
    model = train.with_suffix(".model")
    subprocess.run(["liblinear-train", "-q", "-s", "0", "-B", "1", train, model], check=True)
    report = subprocess.check_output(["liblinear-predict", test, model, train.with_suffix(".predictions")], text=True)
    return float(re.search(r"Accuracy = ([\d.]+)%", report)[1]) / 100


@pytest.mark.parametrize("classes", [
    pytest.param([SANDAL, SNEAKER], id="two_shoes"),
    pytest.param([T_SHIRT, SHIRT], id="two_shirts", marks=pytest.mark.slow),
    pytest.param(range(10), id="all_ten", marks=pytest.mark.slow),
])
def test_accuracy_is_within_a_point_of_liblinear(tmp_path, classes):
    train, test = write_libsvm(tmp_path, classes, train_count=12000)
    ours = accuracy(run_job(["tillite-train", "--libsvm", train, "--test", test], workers=2, timeout=600).output)
    theirs = liblinear_accuracy(train, test)
    print(f"tillite {ours:.4f}, liblinear {theirs:.4f}")
    assert ours >= theirs - 0.01 and theirs > 0.8


def test_the_model_does_not_depend_on_the_shape_of_the_job_or_on_gzip(tmp_path):
    # The last batch has one example, so two of the three workers push nothing.
    train, test = write_libsvm(tmp_path, [SANDAL, SNEAKER, ANKLE_BOOT], train_count=321)
    zipped = tmp_path / "train.svm.gz"
    zipped.write_bytes(gzip.compress(train.read_bytes(), 1))
    models = []
    for file, workers, servers in [(train, 1, 1), (zipped, 3, 2)]:
        job = run_job(["tillite-train", "--libsvm", file, "--test", test, "--learning-rate", 0.03],
                      workers, servers, ["--checkpoint-dir", tmp_path / f"out{workers}"])
        assert accuracy(job.output) > 0.8
        models.append(exported(tmp_path / f"out{workers}"))
    np.testing.assert_array_equal(models[0]["weights/ids"], models[1]["weights/ids"])
    np.testing.assert_allclose(models[0]["weights/values"], models[1]["weights/values"], atol=1e-4)
