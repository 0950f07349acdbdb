"""A film recommender whose embeddings live on the servers. The tutorial explains it.

Train it, or resume training:
    tillite run -w 2 -s 1 --checkpoint-dir saved -- python3 movielens.py train ratings.csv
Serve it, and ask what a user would like:
    tillite-server --serve --checkpoint-dir saved &
    python3 movielens.py recommend ratings.csv --user 15
"""
import argparse
import pathlib
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import tillite
import tillite.torch
from movielens_ratings import Ratings, read_ratings
from tillite.torch import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

WIDTH, BATCH = 32, 256


class Head(nn.Module):
    """Turns a user's row and a film's row into a rating. Every worker has a copy."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: torch.Tensor, films: torch.Tensor) -> torch.Tensor:
        together = users * films
        return 3.5 + together.sum(1) + self.layers(torch.cat([users, films, together], 1)).squeeze(1)


class Recommender(nn.Module):
    def __init__(self, job: tillite.Job) -> None:
        super().__init__()
        configs = [EmbeddingBagConfig(10_000, WIDTH, "users"), EmbeddingBagConfig(10_000, WIDTH, "films")]
        rule = tillite.Adagrad(lr=0.03, weight_decay=0.0003, initial_accumulator_value=1e-5)
        self.tables = EmbeddingBagCollection(job, configs, rule, deterministic=True)
        self.head = Head()

    def forward(self, users: torch.Tensor, films: torch.Tensor) -> torch.Tensor:
        rows = self.tables(KeyedJaggedTensor.from_dict({"users": users, "films": films}))
        return self.head(rows["users"], rows["films"])


def shuffled(count: int, seed: int) -> torch.Tensor:
    """The same order on every worker and in every run."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def evaluate(model: Recommender, users: torch.Tensor, films: torch.Tensor, stars: torch.Tensor) -> float:
    """The root mean square error. In eval() with gradients off, looking up an id makes no row for it."""
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(*part) for part in zip(users.split(65536), films.split(65536))])
    model.train()
    return float((guesses.clamp(0.5, 5) - stars).square().mean().sqrt())


def train(job: tillite.Job, ratings: Ratings, epochs: int) -> None:
    dist.init_process_group("tillite")
    users, films, stars = map(torch.from_numpy, ratings)
    test, training = shuffled(len(stars), 0).tensor_split([len(stars) // 10])
    batch_size = min(BATCH, len(training) // job.worker_count)
    if not len(test) or not batch_size:
        sys.exit(f"{len(stars)} ratings are too few to train on and to test with")
    steps_per_epoch = len(training) // (batch_size * job.worker_count)

    torch.manual_seed(0)
    model = Recommender(job)
    parallel = nn.parallel.DistributedDataParallel(model)
    tillite.torch.register_hook(parallel)
    local = torch.optim.Adam(model.head.parameters(), lr=0.002, weight_decay=0.03)
    optimizer = tillite.torch.ServerOptimizer(parallel, local)
    # Readers see only tables, so the head's weights are copied into one.
    published = tillite.DenseTable(job, "head", len(parameters_to_vector(model.head.parameters())), consistency="async")

    job.attach(model=model, optimizer=optimizer)
    step = int(job.restored_position or 0)
    if step and job.rank == 0:
        print(f"resuming after step {step}", flush=True)

    for epoch in range(step // steps_per_epoch, epochs):
        order = training[shuffled(len(training), 1 + epoch)][job.rank::job.worker_count]
        for batch in order.split(batch_size)[step % steps_per_epoch:steps_per_epoch]:
            optimizer.zero_grad()
            nn.functional.mse_loss(parallel(users[batch], films[batch]), stars[batch]).backward()
            optimizer.step()
            if job.rank == 0:
                published.set(parameters_to_vector(model.head.parameters()))
            step += 1
            job.step(str(step).encode())
        job.checkpoint()
        if job.rank == 0:
            print(f"epoch {epoch + 1}: RMSE {evaluate(model, users[test], films[test], stars[test]):.4f}", flush=True)
    if job.rank == 0:
        print(f"final RMSE {evaluate(model, users[test], films[test], stars[test]):.6f}", flush=True)
    dist.barrier()


def recommend(reader: tillite.Reader, ratings: Ratings, user: int) -> None:
    """Print the best ten of the films that `user` has not rated, and that many others have."""
    if user not in ratings.users:
        sys.exit(f"user {user} has no rating in the file")
    films, counts = np.unique(ratings.films, return_counts=True)
    films = np.setdiff1d(films[counts >= min(20, counts.max())], ratings.films[ratings.users == user])
    head, published = Head(), reader.table("head")
    assert isinstance(published, tillite.DenseTable)
    vector_to_parameters(torch.from_numpy(published.pull()), head.parameters())
    film_rows = reader.table("films").pull(torch.from_numpy(films))
    user_row = reader.table("users").pull(torch.tensor([user]))
    with torch.no_grad():
        guesses = head(user_row.expand_as(film_rows), film_rows)
    for place in guesses.argsort(descending=True)[:10]:
        print(f"film {films[place]}: {guesses[place].clamp(0.5, 5):.2f} stars")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["train", "recommend"])
    parser.add_argument("ratings", type=pathlib.Path, help="a MovieLens ratings.csv, ratings.dat or u.data")
    parser.add_argument("--epochs", type=int, default=6, help="how often to go through the ratings")
    parser.add_argument("--user", type=int, default=1, help="whom to recommend films to")
    options = parser.parse_args()
    try:
        ratings = read_ratings(options.ratings)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {options.ratings}: {error}")

    torch.set_num_threads(1)
    if options.task == "train":
        with tillite.Job() as job:
            train(job, ratings, options.epochs)
    else:
        with tillite.Reader() as reader:
            recommend(reader, ratings, options.user)


if __name__ == "__main__":
    main()
