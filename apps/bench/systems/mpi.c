/* Open MPI, busy-polling, over TCP or shared memory. The harness picks the fastest of several allreduce algorithms. */
#include "harness/machine.h"
#include "systems/systems.h"

#include <errno.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Values of coll_tuned_allreduce_algorithm: its own choice, recursive doubling, ring, segmented ring. */
static const int algorithms[] = {0, 3, 4, 5};
static MPI_Comm communicators[COUNT_OF(algorithms)];

static void launch_over(const char *transports)
{
	const char *rank = getenv("OMPI_COMM_WORLD_RANK");

	if (rank) {
		node.rank = atoi(rank);
		return;
	}
	setenv("OMPI_MCA_pml", "ob1", 1);
	setenv("OMPI_MCA_btl", transports, 1);
	setenv("OMPI_MCA_btl_tcp_if_include", "lo", 1);
	setenv("OMPI_MCA_oob_tcp_if_include", "lo", 1);
	setenv("OMPI_MCA_plm", "isolated", 1);
	setenv("OMPI_MCA_mpi_yield_when_idle", "0", 1);
	setenv("OMPI_MCA_coll_tuned_use_dynamic_rules", "1", 1);
	setenv("TMPDIR", node.folder, 1);
	node_check(machine_confine(node.cpus[0], node.cpus[1]));
	execlp("mpirun", "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--stdin", "none",
	       "-n", "2", node.argv[0], node.argv[1], NULL);
	node_die("cannot run mpirun: %s; install openmpi-bin", strerror(errno));
}

static void launch_over_tcp(void)
{
	launch_over("tcp,self");
}

static void launch_over_shared_memory(void)
{
	launch_over("vader,self");
}

/* A communicator keeps the algorithm that was set when it was made. */
static void initialize(void)
{
	MPI_T_cvar_handle setting;
	int index, count, provided;

	MPI_Init(NULL, NULL);
	MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
	if (MPI_T_cvar_get_index("coll_tuned_allreduce_algorithm", &index) != MPI_SUCCESS ||
	    MPI_T_cvar_handle_alloc(index, NULL, &setting, &count) != MPI_SUCCESS)
		node_die("this MPI has no coll_tuned_allreduce_algorithm; use Open MPI");
	for (unsigned i = 0; i < COUNT_OF(algorithms); i++) {
		if (MPI_T_cvar_write(setting, &algorithms[i]) != MPI_SUCCESS)
			node_die("cannot choose allreduce algorithm %d", algorithms[i]);
		MPI_Comm_dup(MPI_COMM_WORLD, &communicators[i]);
	}
	MPI_T_cvar_handle_free(&setting);
	MPI_T_finalize();
}

static void allreduce(float *values, size_t count)
{
	MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, communicators[node.tuning]);
}

static void finalize(void)
{
	MPI_Finalize();
}

const struct system mpi_system = {
        "mpi",
        .tunings = COUNT_OF(algorithms),
        .starts_own_workers = true,
        .launch = launch_over_tcp,
        .connect = initialize,
        .allreduce = allreduce,
        .close = finalize,
};

const struct system mpi_shm_system = {
        "mpi-shm",
        .tunings = COUNT_OF(algorithms),
        .starts_own_workers = true,
        .launch = launch_over_shared_memory,
        .connect = initialize,
        .allreduce = allreduce,
        .close = finalize,
};
