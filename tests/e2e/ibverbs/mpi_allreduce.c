/* Sums of one number to several MiB, which UCX sends inline, through buffers and by READ. */
#include <mpi.h>
#include <stdio.h>

#define LONGEST (1 << 20)

static int values[LONGEST], sums[LONGEST];

int main(int argc, char **argv)
{
	int rank, size, wrong = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	for (int count = 1; count <= LONGEST; count *= 4) {
		for (int i = 0; i < count; i++)
			values[i] = (i + count) * (rank + 1);
		MPI_Allreduce(values, sums, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		for (int i = 0; i < count; i++)
			wrong += sums[i] != (i + count) * (size * (size + 1) / 2);
	}
	printf("rank %d of %d has %d wrong sums\n", rank, size, wrong);
	MPI_Finalize();
	return wrong != 0;
}
