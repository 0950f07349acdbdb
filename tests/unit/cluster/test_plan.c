/* From a launcher's variables and the settings to a process's plan. */
#include "cluster/launch/plan.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static struct til_settings *settings;
static struct ps_plan plan;

static void free_settings(void)
{
	til_settings_free(settings);
	settings = NULL;
}

TestSuite(plan, .fini = free_settings);

/* @variables is the whole environment, as "A=1 B=2". */
static int plan_with(unsigned roles, const char *variables)
{
	char *copy = strdup(variables), *rest = NULL;

	clearenv();
	setenv("TILLITE_CONFIG", "/dev/null", true);
	for (char *pair = strtok_r(copy, " ", &rest); pair; pair = strtok_r(NULL, " ", &rest)) {
		char *name = strsep(&pair, "=");

		setenv(name, pair, true);
	}
	free(copy);
	free_settings();
	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0, "%s", til_last_error());
	return ps_plan_make(settings, roles, &plan);
}

static void expect_plan(unsigned roles, const char *variables, enum ps_hosting hosting, const char *host)
{
	cr_assert_eq(plan_with(roles, variables), 0, "%s: %s", variables, til_last_error());
	cr_expect_eq(plan.hosting, hosting, "%s: hosting %d", variables, plan.hosting);
	cr_expect_str_eq(plan.host, host, "%s: host %s", variables, plan.host);
}

static void expect_error(unsigned roles, const char *variables, const char *part)
{
	cr_expect_eq(plan_with(roles, variables), -EINVAL, "%s", variables);
	cr_expect(strstr(til_last_error(), part), "\"%s\" does not say \"%s\"", til_last_error(), part);
}

Test(plan, the_defaults_stay_on_loopback)
{
	expect_plan(TIL_PS_WORKER, "", PS_ALONE, "127.0.0.1");
	expect_plan(TIL_PS_SERVER, "", PS_MUST_HOST, "127.0.0.1");
	expect_plan(TIL_PS_WORKER, "TILLITE_SERVERS=1", PS_NEVER_HOSTS, "127.0.0.1");
	expect_plan(TIL_PS_WORKER, "TILLITE_WORKERS=2", PS_MAY_HOST, "127.0.0.1");
	expect_plan(TIL_PS_WORKER, "TILLITE_SCHEDULER=[::1]:7", PS_NEVER_HOSTS, "::1");
	expect_plan(TIL_PS_SERVER, "TILLITE_SERVERS=2 TILLITE_RANK=1", PS_NEVER_HOSTS, "127.0.0.1");
}

Test(plan, torchrun_makes_a_job_with_no_server_beside_its_own_port)
{
	expect_plan(TIL_PS_WORKER, "RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=gpu1 MASTER_PORT=29500",
	            PS_MUST_HOST, "gpu1");
	cr_expect(plan.hello.workers == 4 && plan.hello.servers == 0 && plan.hello.rank == 0);
	cr_expect_str_eq(plan.port, "22500");
	expect_plan(TIL_PS_WORKER, "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=gpu1 MASTER_PORT=22500",
	            PS_NEVER_HOSTS, "127.0.0.1");
	cr_expect_str_neq(plan.port, "22500");
	expect_plan(TIL_PS_WORKER, "RANK=0 WORLD_SIZE=2 MASTER_ADDR=gpu1 TILLITE_SERVERS=2 TILLITE_SCHEDULER=ps0:7470",
	            PS_NEVER_HOSTS, "ps0");
}

Test(plan, the_innermost_launcher_wins)
{
	expect_plan(TIL_PS_WORKER,
	            "SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_NODELIST=n[01-03,07],m4 SLURM_STEP_NODELIST=n02 "
	            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=2",
	            PS_NEVER_HOSTS, "n01");
	cr_expect(plan.hello.rank == 5 && plan.hello.workers == 8);
	expect_plan(TIL_PS_WORKER, "SLURM_PROCID=3 SLURM_NTASKS=4 TILLITE_WORKERS=4 TILLITE_SERVERS=1 TILLITE_RANK=0",
	            PS_NEVER_HOSTS, "127.0.0.1");
	cr_expect_eq(plan.hello.rank, 0, "settings win over any launcher");
}

Test(plan, slurm_steps_count_and_the_batch_script_does_not)
{
	expect_plan(TIL_PS_WORKER, "ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=4", PS_ALONE, "127.0.0.1");
	expect_plan(TIL_PS_WORKER,
	            "ENVIRONMENT=BATCH SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=9 SLURM_STEP_NUM_TASKS=4 "
	            "SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NODELIST=rack[2-3]-n[07,09]",
	            PS_MUST_HOST, "rack2-n07");
	cr_expect_eq(plan.hello.workers, 4);
	expect_plan(TIL_PS_SERVER, "SLURM_PROCID=1 SLURM_NTASKS=2 TILLITE_WORKERS=8 TILLITE_SCHEDULER=n1:7470",
	            PS_NEVER_HOSTS, "n1");
	cr_expect(plan.hello.rank == 1 && plan.hello.servers == 2 && plan.hello.workers == 8);
}

Test(plan, srun_with_pmi2_is_slurm_and_mpiexec_inside_a_step_is_mpich)
{
	expect_plan(TIL_PS_WORKER,
	            "PMI_RANK=0 PMI_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) "
	            "SLURM_JOB_NODELIST=n[1-4] SLURM_STEP_NODELIST=n[3-4]",
	            PS_MUST_HOST, "n3");
	expect_plan(TIL_PS_WORKER,
	            "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=4 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 "
	            "SLURM_JOB_NODELIST=n[1-2] SLURM_STEP_NODELIST=n2",
	            PS_NEVER_HOSTS, "n1");
	cr_expect(plan.hello.rank == 5 && plan.hello.workers == 8);
}

Test(plan, under_dmlc_the_scheduler_is_a_process_of_its_own)
{
	static const char job[] = "DMLC_ROLE=server DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=1 DMLC_PS_ROOT_URI=root "
	                          "DMLC_PS_ROOT_PORT=8000 DMLC_USE_KUBERNETES=1";

	expect_plan(TIL_PS_SERVER, job, PS_NEVER_HOSTS, "root");
	expect_plan(TIL_PS_SCHEDULER, job, PS_MUST_HOST, "root");
	cr_expect_str_eq(plan.listen_host, "0.0.0.0");
	cr_expect(plan.config.workers == 2 && plan.config.servers == 1);
}

Test(plan, what_cannot_work_is_refused_with_its_source)
{
	expect_error(TIL_PS_WORKER, "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2",
	             "TILLITE_SCHEDULER=HOST:PORT");
	expect_error(TIL_PS_WORKER, "RANK=first WORLD_SIZE=2", "RANK cannot be used");
	expect_error(TIL_PS_WORKER, "DMLC_ROLE=worker DMLC_NUM_WORKER=1", "DMLC_NUM_SERVER");
	expect_error(TIL_PS_WORKER, "TILLITE_SCHEDULER=node:0", "a port above 0");
	expect_error(TIL_PS_WORKER, "TILLITE_SERVERS=0 TILLITE_ELASTIC=on", "needs servers");
	expect_error(TIL_PS_SERVER, "TILLITE_SERVERS=2 TILLITE_SCHEDULER_LISTEN=0.0.0.0", "its `rank`");
	expect_error(TIL_PS_SERVER, "TILLITE_SERVERS=0", "TILLITE_SERVERS");
	expect_error(TIL_PS_SERVER, "TILLITE_CHECKPOINT_EVERY=1m", "checkpoint-dir");
}

Test(plan, one_host_stays_local_and_several_need_an_interface)
{
	struct ps_control_welcome here = {.membership.one_host = true, .one_machine = true}, apart = {0};

	plan_with(TIL_PS_WORKER, "DMLC_INTERFACE=eth0");
	cr_expect_eq(ps_plan_choose_port(settings, &here, ""), 0);
	cr_expect_str_eq(til_settings_text(settings, "profile"), "local");
	plan_with(TIL_PS_WORKER, "TILLITE_INTERFACE=eth0");
	cr_expect_eq(ps_plan_choose_port(settings, &here, ""), 0);
	cr_expect_str_eq(til_settings_text(settings, "profile"), "auto");
	plan_with(TIL_PS_WORKER, "");
	cr_expect_eq(ps_plan_choose_port(settings, &apart, ""), -ENODEV);
	plan_with(TIL_PS_WORKER, "TILLITE_PROFILE=local");
	cr_expect_eq(ps_plan_choose_port(settings, &apart, ""), -EINVAL);
}

Test(plan, with_replicas_only_the_scheduler_process_hosts_the_scheduler)
{
	static const char job[] = "TILLITE_REPLICAS=2 TILLITE_SERVERS=2 TILLITE_RANK=0";

	expect_plan(TIL_PS_SCHEDULER, job, PS_MUST_HOST, "127.0.0.1");
	expect_plan(TIL_PS_SERVER, job, PS_NEVER_HOSTS, "127.0.0.1");
	expect_plan(TIL_PS_WORKER, "TILLITE_REPLICAS=2", PS_NEVER_HOSTS, "127.0.0.1");
	cr_expect_str_eq(plan.expected_host, "the scheduler process");
}

Test(plan, what_cannot_be_replicated_is_refused)
{
	expect_error(TIL_PS_SERVER | TIL_PS_WORKER, "TILLITE_REPLICAS=2 TILLITE_SERVERS=2", "one role");
	expect_error(TIL_PS_SERVER | TIL_PS_SCHEDULER, "TILLITE_REPLICAS=2 TILLITE_SERVERS=2", "one role");
	expect_error(TIL_PS_SERVER, "TILLITE_REPLICAS=2 TILLITE_SERVERS=1", "`servers` to 2 or more");
	expect_error(TIL_PS_WORKER, "TILLITE_REPLICAS=2 TILLITE_SERVERS=0", "`servers` to 2 or more");
	expect_error(TIL_PS_SCHEDULER, "TILLITE_REPLICAS=2", "`servers` to 2 or more");
	expect_error(TIL_PS_WORKER,
	             "TILLITE_REPLICAS=2 DMLC_ROLE=worker DMLC_NUM_WORKER=1 DMLC_NUM_SERVER=2 "
	             "DMLC_PS_ROOT_URI=node0 DMLC_PS_ROOT_PORT=9000",
	             "ps-lite");
	cr_assert_eq(plan_with(TIL_PS_SERVER, "TILLITE_REPLICAS=2 TILLITE_CHECKPOINT_DIR=/saved"), 0);
	cr_expect_eq(ps_plan_make_serving(settings, TIL_PS_SERVER, &plan), -EINVAL);
	cr_expect(strstr(til_last_error(), "--serve"), "%s", til_last_error());
}

Test(plan, a_reader_may_share_the_environment_of_any_job)
{
	expect_plan(TIL_PS_READER,
	            "TILLITE_REPLICAS=2 TILLITE_SERVERS=2 TILLITE_ELASTIC=on TILLITE_CHECKPOINT_DIR=/saved "
	            "TILLITE_CHECKPOINT_EVERY=1s TILLITE_CHECKPOINT_INCREMENTAL=on",
	            PS_NEVER_HOSTS, "127.0.0.1");
}
