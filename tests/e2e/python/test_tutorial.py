"""The tutorial's example, on made-up ratings, and the README's program."""
import importlib.util
import re
import subprocess
import sys

import numpy as np
import pytest

from support.jobs import Process, environment, free_address, run_job, start_job

RATINGS = [(1, 31, 2.5), (20, 1029, 4.0)]


@pytest.fixture
def read(root, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("ratings", root / "apps/examples/movielens_ratings.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    def read_text(text, encoding="utf-8"):
        (tmp_path / "ratings").write_bytes(text.encode(encoding))
        return list(zip(*module.read_ratings(tmp_path / "ratings")))

    return read_text


@pytest.mark.parametrize("text", [
    "userId,movieId,rating,timestamp\n1,31,2.5,1260759144\n20,1029,4.0,1260759179\n",
    "1::31::2.5::978300760\n20::1029::4::978302109",
    "1\t31\t2.5\t881250949\n20\t1029\t4\t891717742\n",
    "1  31 2.5\n\n20 1029 4\n",
    "\ufeffMy ratings\r\n\r\nUSER ID;Movie ID;Rating\r\n1;31;2,5\r\n;;\r\n20;1029;4\r\n",
    '"","movieId","title","userId","rating"\n"1",31,"Good, Bad; Ugly",1,2.5\n"2",1029,"Dumbo",20,4\n',
    "user_id, item_id, rating\n1.0, 31.0, 2.5\nuser_id, item_id, rating\n20, 1029, 4\n",
])
def test_ratings_are_read_as_people_save_them(read, text):
    assert read(text) == RATINGS


@pytest.mark.parametrize("text, encoding, error", [
    ("userId,movieId,rating\n", "utf-8", "no ratings"),
    ("userId,movieId,rating\n1,31,2,5\n", "utf-8", "line 2 .* 3 fields"),
    ("1,31,4\n\n1,32,NaN\n", "utf-8", "line 3"),
    ("1,4,31\n", "utf-8", "rating from 0 to 5"),
    ("movieId,title,genres\n1,Toy Story,Comedy\n", "utf-8", "line 1"),
    ("1,31,4\n", "utf-16", "UTF-8"),
])
def test_a_file_that_would_be_misread_is_refused(read, text, encoding, error):
    with pytest.raises(ValueError, match=error):
        read(text, encoding)


def write_ratings(path):
    """Films with an even number are the good ones."""
    random = np.random.default_rng(0)
    users, films = random.integers(1, 200, 8000), random.integers(1, 100, 8000)
    stars = 4.5 - 2.5 * (films % 2) + random.choice([-0.5, 0, 0.5], 8000)
    path.write_text("".join(f"{user}::{film}::{rating}::0\n" for user, film, rating in zip(users, films, stars)))


def test_training_is_killed_resumed_exported_and_served(root, tmp_path):
    write_ratings(ratings := tmp_path / "ratings.dat")
    example = [sys.executable, root / "apps/examples/movielens.py"]

    def train(folder, epochs, start=run_job, **options):
        return start([*example, "train", ratings, "--epochs", epochs], 2, 1, ["--checkpoint-dir", tmp_path / folder],
                     **options)

    with train("killed", 10**6, start_job) as job:
        job.await_output("epoch 2:", 180)
        job.kill()
    newest = max(path.name for path in (tmp_path / "killed").glob("checkpoint-??????"))
    epochs = int(newest.partition("-")[2]) + 3
    resumed, unbroken = (train(folder, epochs, timeout=300).output for folder in ("killed", "unbroken"))
    errors = [float(re.search(r"final RMSE (\S+)", output)[1]) for output in (resumed, unbroken)]
    assert "resuming after step" in resumed and errors[0] == errors[1] < 0.6

    subprocess.run(["tillite", "checkpoint", "export", tmp_path / "killed", tmp_path / "export"], check=True)
    assert b'"films/values"' in (tmp_path / "export").read_bytes()

    settings = environment(scheduler=free_address())
    with Process(["tillite-server", "--serve", "--checkpoint-dir", tmp_path / "killed"], env=settings), \
            Process([*example, "recommend", ratings, "--user", 15], env=settings) as reader:
        films = re.findall(r"film (\d+):", reader.succeed(180))
    assert len(films) == 10 and all(int(film) % 2 == 0 for film in films)


def test_the_readmes_program_learns(root):
    program = re.search(r"```python\n(.*?)```", (root / "README.md").read_text(), re.S)[1]
    losses = re.findall(r"loss (\d\.\d{4})", run_job([sys.executable, "-c", program], 2, 1, timeout=180).output)
    assert len(losses) == 2 and all(float(loss) < 0.01 for loss in losses)
