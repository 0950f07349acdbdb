"""A recommender under DDP, for test_attach.py: resume_worker.py STEPS [DIE_AFTER]. It prints a digest of its state."""
import hashlib
import os
import signal
import sys
import warnings

import tillite
import tillite.torch
import torch
from torch import nn

warnings.filterwarnings("error", "the rows of a tillite embedding")
steps, die_after = int(sys.argv[1]), int((sys.argv[2:] or [0])[0])


def saved_step():
    try:
        return tillite.read_state(os.environ["TILLITE_CHECKPOINT_DIR"])["scheduler"]["last_epoch"]
    except tillite.Error:
        return 0


torch.distributed.init_process_group("gloo")
with tillite.Job() as job:
    torch.manual_seed(job.rank)
    items = tillite.torch.Embedding(job, "items", 4, tillite.Adam(0.05), deterministic=True)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(items, nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)))
    optimizer = tillite.torch.ServerOptimizer(model, torch.optim.Adam(model.parameters(), 0.01))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps + 1, cycle_momentum=False)
    extra = nn.Module()
    extra.register_buffer("narrow", torch.randn(3).bfloat16())
    extra.register_buffer("empty", torch.zeros(0, 2))
    extra.register_buffer("flag", torch.tensor(True))
    resumed = job.attach(model=model, optimizer=optimizer, scheduler=scheduler, random=tillite.RandomState(),
                         extra=extra)
    start = int(job.restored_position or 0)
    assert scheduler.last_epoch == start and (resumed or not start)
    os.write(1, b"starting at %d\n" % start)
    for step in range(start, steps):
        ids = torch.randint(50, (16,))
        optimizer.zero_grad()
        (model(ids)[:, 0] - ids.sin()).square().mean().backward()
        optimizer.step()
        scheduler.step()
        job.step(b"%d" % (step + 1))
        if die_after and step >= die_after:
            if step == steps - 5:
                job.checkpoint()
            if job.rank == 1 and saved_step() >= die_after:
                os.kill(os.getpid(), signal.SIGKILL)
    tensors = [items(torch.arange(50)), *model.parameters(), *model.buffers(), extra.narrow.float()]
    digest = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors))
    os.write(1, f"digest {job.rank} {digest.hexdigest()}\n".encode())
