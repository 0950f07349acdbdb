"""sync_worker.py TABLES LENGTH ROUNDS [set]: checks every sum, prints "done", and stays in the job until SIGUSR1.

With "set", worker 0 overwrites the table as soon as it has each sum, while the others' answers are still on their way.
"""
import signal
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

import numpy  # noqa: E402
import tillite  # noqa: E402


def main() -> None:
    table_count, length, rounds = map(int, sys.argv[1:4])
    sets = "set" in sys.argv[4:]
    pattern = (numpy.arange(length) % 1021 + 1).astype("float32")
    with tillite.Job() as job:
        tables = [tillite.DenseTable(job, f"table {number}", (length,)) for number in range(table_count)]
        for number in range(1, rounds + 1):
            for table in tables:
                expected = pattern * (job.worker_count + number - 1 if sets else job.worker_count * number)
                assert numpy.array_equal(table.push_pull(pattern), expected), f"round {number} is wrong"
                if sets and job.rank == 0:
                    table.set(pattern * number)
        job.barrier()
        print("done", flush=True)
        signal.sigwait([signal.SIGUSR1])


main()
