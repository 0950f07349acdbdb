"""sync_worker.py TABLES LENGTH ROUNDS [set|drop]: checks every sum, prints "done", and stays in the job until SIGUSR1.

With "set", worker 0 overwrites the table as soon as it has each sum, while the others' answers are still on their way.
With "drop", the workers end by making tables that worker 0 drops at that moment.
"""
import signal
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

import numpy  # noqa: E402
import tillite  # noqa: E402


def drop_while_answering(job: tillite.Job, pattern: numpy.ndarray, times: int) -> None:
    for number in range(1, times + 1):
        table = tillite.DenseTable(job, "dropped", pattern.shape, initializer=number)
        assert numpy.array_equal(table.push_pull(pattern), pattern * job.worker_count + number)
        try:
            while job.rank:
                assert numpy.array_equal(table.pull(), pattern * job.worker_count + number)
        except tillite.Error as error:
            assert "has been dropped" in str(error), error
        table.drop()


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
        if "drop" in sys.argv[4:]:
            drop_while_answering(job, pattern, rounds)
        job.barrier()
        print("done", flush=True)
        signal.sigwait([signal.SIGUSR1])


main()
