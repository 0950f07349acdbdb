"""tillite-train on IDX files: the demo, and its weights beside single-process training in PyTorch."""
import re

import numpy as np
import pytest
import torch

from support.jobs import Processes, run_job
from support.netns import Network
from support.training import FASHION, accuracy, exported, fashion, write_idx

# The last batch of an epoch has 3 examples, fewer than the most workers.
EXAMPLES, BATCH, EPOCHS, HIDDEN = 1003, 50, 2, 32


def shuffled(count, seed):
    order = []
    for i in range(count):
        seed = (seed * 6364136223846793005 + 1442695040888963407) % 2**64
        place = (seed >> 32) * (i + 1) >> 32
        order.append(i)
        order[i], order[place] = order[place], i
    return torch.tensor(order)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    data = write_idx(tmp_path_factory.mktemp("idx"), EXAMPLES, 200)
    return ["tillite-train", "--idx", data, "--batch", BATCH, "--epochs", EPOCHS, "--hidden", HIDDEN,
            "--learning-rate", 0.05]


@pytest.fixture(scope="module")
def single_process_weights(command, tmp_path_factory):
    start = tmp_path_factory.mktemp("start") / "checkpoints"
    run_job([*command, "--steps", 0], flags=["--checkpoint-dir", start])
    torch.set_num_threads(1)
    weights = torch.tensor(exported(start)["weights"], requires_grad=True)
    images = torch.tensor(fashion()[0][:EXAMPLES]).flatten(1) / 255
    labels = torch.tensor(fashion()[1][:EXAMPLES]).long()
    optimizer = torch.optim.SGD([weights], lr=0.05, momentum=0.9)
    batches = [batch for epoch in range(EPOCHS) for batch in shuffled(EXAMPLES, 1 << 32 | epoch).split(BATCH)]
    for step, batch in enumerate(batches):
        first, second = weights[:785 * HIDDEN].view(785, HIDDEN), weights[785 * HIDDEN:].view(HIDDEN + 1, 10)
        scores = (images[batch] @ first[:-1] + first[-1]).relu() @ second[:-1] + second[-1]
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - (step - step % 16) / len(batches))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, labels[batch]).backward()
        optimizer.step()
    assert np.abs(weights.detach().numpy() - exported(start)["weights"]).max() > 0.1, "training moves the weights"
    return weights.detach().numpy()


def test_the_demo_reaches_its_accuracy_and_reports_its_speed():
    output = run_job(["tillite-train", "--idx", FASHION, "--epochs", 2], workers=2, servers=1, timeout=120).output
    assert accuracy(output) >= 0.85 and output.splitlines()[-1].startswith("accuracy")
    assert re.search(r"^epoch 2/2  step 1876/1876  loss 0\.\d+", output, re.MULTILINE)
    assert re.search(r"^samples/s [1-9]\d*\nrequest latency p50 [1-9][\d.]* us  p99 .* p99.9 ", output, re.MULTILINE)


@pytest.mark.parametrize("servers", [1, 2])
@pytest.mark.parametrize("workers", [1, 2, 4])
def test_sync_weights_equal_those_of_one_process(command, single_process_weights, tmp_path, workers, servers):
    run_job(command, workers, servers, ["--checkpoint-dir", tmp_path / "out"])
    np.testing.assert_allclose(exported(tmp_path / "out")["weights"], single_process_weights, atol=2e-5)


@pytest.mark.parametrize("loss_percent", [0, 1])
def test_the_weights_are_the_same_across_two_hosts(command, single_process_weights, tmp_path, loss_percent):
    with Network(hosts=2) as network:
        server_host, worker_host = network.hosts
        network.drop(percent=loss_percent)
        with Processes(scheduler=f"{server_host.address}:7700", workers=2, servers=1, profile="kernel",
                       interface=server_host.interface, checkpoint_dir=tmp_path / "out") as job:
            job.start("tillite-server", host=server_host)
            for rank in range(2):
                job.start(*command, host=worker_host, rank=rank)
            for process in reversed(job.started):
                process.succeed(timeout=90)
        assert (network.dropped() > 50) == bool(loss_percent)
    np.testing.assert_allclose(exported(tmp_path / "out")["weights"], single_process_weights, atol=2e-5)


def train_as_nobody(nobody, arguments, loss_percent, timeout):
    """With no setting but the scheduler's address and the counts. Returns the accuracy."""
    with Network(hosts=2) as network:
        first, second = network.hosts
        if loss_percent:
            network.switch_offloads_off()
        network.drop(percent=loss_percent)
        with Processes(scheduler=f"{first.address}:7470", workers=2, servers=1) as job:
            job.start(*nobody("tillite-server"), host=first)
            for host in network.hosts:
                job.start(*nobody("tillite-train", "--idx", FASHION, *arguments), host=host)
            outputs = [process.succeed(timeout) for process in reversed(job.started)]
        assert all("udp profile" in output for output in outputs), outputs
        assert (network.dropped() > 50) == bool(loss_percent)
    return accuracy("".join(outputs))


@pytest.mark.parametrize("loss_percent", [0, 1])
def test_fashion_mnist_across_two_hosts_as_nobody_equals_a_run_on_one(nobody, loss_percent):
    arguments = ["--steps", 60, "--deterministic"]
    alone = accuracy(run_job(["tillite-train", "--idx", FASHION, *arguments], workers=2).output)
    assert train_as_nobody(nobody, arguments, loss_percent, timeout=120) == alone > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("loss_percent", [0, 1])
def test_the_whole_demo_across_two_hosts_as_nobody(nobody, loss_percent):
    assert train_as_nobody(nobody, [], loss_percent, timeout=1800) >= 0.85


def test_a_run_that_diverges_says_so_instead_of_reporting_an_accuracy(command):
    job = run_job([*command, "--learning-rate", "1e30"], workers=2, check=False)
    assert job.returncode != 0 and "lower --learning-rate" in job.output and "accuracy" not in job.output
