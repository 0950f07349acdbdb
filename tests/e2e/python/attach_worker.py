"""Workers without PyTorch for test_attach.py: attach_worker.py SCENARIO [ARGUMENT...]"""
import collections
import glob
import os
import sys
import time

import numpy as np
import tillite
from pytest import raises


class Box:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def saved_count():
    return len(glob.glob(os.environ["TILLITE_CHECKPOINT_DIR"] + "/checkpoint-" + "[0-9]" * 6))


def count(job, consistency, checkpoints):
    """The box counts steps, and changes long before the step's push. Only a collective keeps the workers together."""
    table = tillite.DenseTable(job, "a", 1, dtype="int64", consistency=consistency) if consistency != "none" else None
    box = Box(steps=0, rank=job.rank)
    if job.attach(box=box):
        assert box.state["steps"] == int(job.restored_position or 0)
        os.write(1, b"resumed from rank %d\n" % box.state["rank"])
    while True:
        box.state["steps"] += 1
        time.sleep(0.002)
        enough = job.allreduce(np.array([saved_count() >= int(checkpoints)], "int32"))[0]
        if table:
            table.push(np.array([1]))
        job.step(b"%d" % box.state["steps"])
        if box.state["steps"] == 5:
            os.write(1, b"training\n")
        if enough:
            job.barrier()
            return


def outlive(job, ending):
    """Worker 0 leaves after step 2, while the latest state of worker 1 is that of step 1."""
    folder = os.environ["TILLITE_CHECKPOINT_DIR"]
    tillite.DenseTable(job, "a", 1, consistency="async")
    box = Box(steps=1)
    job.attach(box=box)
    job.step()
    job.checkpoint()
    if job.rank == 0:
        box.state["steps"] = 2
        job.step()
        job.close()
        os.mkdir(folder + "/left")
        return
    while not os.path.exists(folder + "/left"):
        time.sleep(0.002)
    began = time.monotonic()
    job.begin_checkpoint()
    if ending == "catches up":
        time.sleep(0.1)
        box.state["steps"] = 2
        job.step()
    # The checkpoint waits only so long, which a busy machine may use up.
    was_late = time.monotonic() - began > 1
    job.wait_for_checkpoint()
    assert saved_count() == 2 and tillite.read_state(folder, 0) == {"box": {"steps": 2}}
    assert was_late or tillite.read_state(folder, 1) == {"box": box.state}


def attach_late(job):
    """The first run is saved when only worker 0 has attached."""
    tillite.DenseTable(job, "a", 1)
    is_resumed, box = saved_count(), Box(rank=job.rank)
    job.barrier()
    if is_resumed or job.rank == 0:
        job.attach(box=box)
    assert not is_resumed or box.state == {"rank": 0}
    job.checkpoint()


def run_free(job, checkpoints):
    """Worker 0 is far ahead of worker 1, and worker 2 only pulls."""
    table, box = tillite.DenseTable(job, "a", 1, dtype="int64", consistency="async"), Box(steps=0)
    job.attach(box=box)
    while saved_count() < int(checkpoints) or (job.rank < 2 and not box.state["steps"]):
        for _ in range([200, 1, 0][job.rank]):
            box.state["steps"] += 1
            table.push(np.array([1]))
            job.step(b"%d" % box.state["steps"])
        table.pull()
        time.sleep(0.002)


def replace(job):
    """In an elastic job: the first worker 1 dies after a checkpoint, and the next goes on from its state."""
    table, box = tillite.DenseTable(job, "a", 1, dtype="int64", consistency="async"), Box(steps=0)
    job.attach(box=box)
    if job.rank == 0:
        while table.pull()[0] < 100:
            time.sleep(0.002)
        return
    is_replacement = job.restored_position is not None
    assert box.state["steps"] == (3 if is_replacement else 0)
    for _ in range(3):
        box.state["steps"] += 1
        table.push(np.array([1]))
        job.step(b"%d" % box.state["steps"])
    job.begin_checkpoint()
    job.wait_for_checkpoint()
    if not is_replacement:
        os._exit(1)
    table.push(np.array([100]))


def idle(job):
    """Checkpoints are taken although no step is ever marked, or no further step comes."""
    folder = os.environ["TILLITE_CHECKPOINT_DIR"]
    table, box = tillite.DenseTable(job, "a", 1, dtype="int64"), Box(steps=0)
    job.attach(box=box)

    def train():
        table.push(np.array([1]))
        box.state["steps"] += 1

    def check():
        assert tillite.read_state(folder, job.rank) == {"box": box.state}
        assert tillite.read_checkpoint(folder)["a"][0] == 2 * box.state["steps"]
        job.barrier()

    for _ in range(3):
        train()
    job.checkpoint()
    check()
    train()
    job.step()
    job.begin_checkpoint()
    time.sleep(0.05)
    job.checkpoint()
    check()
    train()
    job.step()
    if job.rank == 0:
        job.begin_checkpoint()
        job.wait_for_checkpoint()
    job.barrier()
    check()

    box.state["broken"] = object()
    with raises(TypeError, match="box.broken is a object"):
        job.checkpoint()
    del box.state["broken"]
    train()


def assorted():
    return dict(none=None, big=2**100, reals=[0.1, -0.0, float("inf")], text="\udc80é", raw=b"\0\xff", pair=(1, {2}),
                keys={3: 4, (5, "a"): 6j}, counter=collections.Counter([7, 7]), queue=collections.deque([8], 3),
                scalar=np.float16(0.5), empty=np.zeros((0, 2)), strided=np.arange(12).reshape(3, 4).T[::2],
                words=np.array(["a", "bc"]), generator=np.random.default_rng(1).bit_generator.state)


def names(job, run):
    tillite.DenseTable(job, "a", 1).push(np.ones(1, "float32"))
    first, second, third = Box(), Box(), Box(steps=3)
    if run == "nothing attached":
        job.step()
    elif run == "first":
        with raises(ValueError, match="no state for first; it has nothing"):
            job.attach(first=first)
        with raises(TypeError, match="lacks state_dict"):
            job.attach(first=3)
        assert not job.attach(first=Box(**assorted()), second=Box(method=first.state_dict), strict=False)
        job.attach(third=third, strict=False)
        with raises(ValueError, match="already attached"):
            job.attach(third=third)
    else:
        with raises(tillite.InvalidArgument, match="call job.attach"):
            job.step()
        with raises(ValueError, match="no state for frist; it has first, second, third"):
            job.attach(frist=first, second=second)
        with raises(ValueError, match="also has state for second"):
            job.attach(first=first)
        assert first.state == {}
        second.state["method"] = second.state_dict
        assert job.attach(first=first, second=second)
        assert repr(first.state) == repr(assorted()) and second.state["method"].__self__ is second
        with raises(ValueError, match="also has state for third"):
            job.step()
        job.checkpoint()
        assert tillite.read_state(os.environ["TILLITE_CHECKPOINT_DIR"])["third"] == {"steps": 3}
        job.attach(strict=False)
        job.step()
    assert "torch" not in sys.modules


# It closes at exit, after Python has ended.
globals()[sys.argv[1]](tillite.Job(), *sys.argv[2:])
