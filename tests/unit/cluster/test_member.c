/* Members on real sockets, with a thread standing for each process. */
#include "cluster/member/member.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	MAILS = 20,
	MAIL_BYTES = 1 << 20
};

struct process {
	pthread_t thread;
	unsigned roles;
	int rank;
	void (*body)(struct process *process);
	struct ps_member *member;
	atomic_int mails;
	atomic_int tables;
	atomic_int workers_present;
	atomic_bool interrupted;
	sem_t failed;
	char why[TIL_ERROR_MAX];
};

static char address[32];

/* The socket stays open, so that the port goes to nobody else. */
static void hold_port(void)
{
	struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	socklen_t size = sizeof(own);
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	cr_assert(!bind(fd, (struct sockaddr *)&own, size) && !getsockname(fd, (struct sockaddr *)&own, &size));
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	snprintf(address, sizeof(address), "127.0.0.1:%u", ntohs(own.sin_port));
	unsetenv("DMLC_ROLE");
}

TestSuite(member, .init = hold_port, .timeout = 60);

static void on_failed(void *context, const char *why)
{
	struct process *process = context;

	snprintf(process->why, sizeof(process->why), "%s", why);
	sem_post(&process->failed);
}

static void on_presence(void *context, uint32_t rank, enum ps_presence presence, uint32_t incarnation)
{
	(void)rank, (void)incarnation;
	((struct process *)context)->workers_present += presence == PS_WORKER_JOINED ? 1 : -1;
}

static int on_create_table(void *context, uint32_t id, const struct ps_table_spec *spec, bool restores)
{
	return (int)id == ((struct process *)context)->tables++ && !restores && spec->options.length == 100 ? 0
	                                                                                                    : -EINVAL;
}

static bool is_interrupted(void *context)
{
	return ((struct process *)context)->interrupted;
}

static void enter_job(struct process *process)
{
	struct til_ps_options options = {
	        .roles = process->roles, .interrupted = is_interrupted, .interrupted_context = process};
	struct ps_member_events events = {process, on_failed, on_presence, on_create_table};
	struct til_settings *settings;

	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0, "%s", til_last_error());
	til_settings_set(settings, "scheduler", address);
	til_settings_set(settings, "workers", "2");
	til_settings_set(settings, "servers", "1");
	til_settings_set(settings, "rank", process->rank ? "1" : "0");
	cr_assert_eq(ps_member_join(settings, &options, &process->member), 0, "%s", til_last_error());
	til_settings_free(settings);
	int status = ps_member_start(process->member, process->roles & TIL_PS_SERVER ? "its address" : "", &events);

	cr_assert_eq(status, 0, "%s", til_last_error());
}

static void leave_job(struct process *process)
{
	cr_expect_eq(ps_member_leave(process->member), 0, "%s", til_last_error());
	if (process->roles & TIL_PS_SERVER) {
		cr_expect_eq(ps_member_await_end(process->member, TIL_NEVER), 0, "%s", til_last_error());
		cr_expect_eq(process->workers_present, 0);
	}
	ps_member_close(process->member);
}

static void *live(void *context)
{
	struct process *process = context;

	enter_job(process);
	process->body(process);
	return NULL;
}

static void run_job(void (*body)(struct process *process))
{
	struct process processes[] = {
	        {.roles = TIL_PS_WORKER}, {.roles = TIL_PS_WORKER, .rank = 1}, {.roles = TIL_PS_SERVER}};

	for (int i = 0; i < 3; i++) {
		processes[i].body = body;
		sem_init(&processes[i].failed, 0, 0);
		pthread_create(&processes[i].thread, NULL, live, &processes[i]);
	}
	for (int i = 0; i < 3; i++)
		pthread_join(processes[i].thread, NULL);
}

static void meet_all(struct process *process)
{
	cr_assert_eq(ps_member_barrier(process->member, TIL_PS_WORKER | TIL_PS_SERVER, 0, 0), 0, "%s",
	             til_last_error());
}

static void make_a_table_in_each_of_many_jobs(struct process *process)
{
	struct til_ps_table_options options = {.size = sizeof(options), .name = "weights", .length = 100};
	struct ps_table_spec spec;
	uint32_t id;

	ps_spec_from_options(&options, &spec);
	for (int job = 0; job < 20; job++) {
		if (job)
			enter_job(process);
		if (process->roles == TIL_PS_WORKER)
			cr_expect_eq(ps_member_open_table(process->member, &spec, &id), 0, "%s", til_last_error());
		leave_job(process);
		cr_expect_eq(atomic_exchange(&process->tables, 0), process->roles == TIL_PS_SERVER);
	}
}

Test(member, one_job_follows_another_on_the_same_address)
{
	run_job(make_a_table_in_each_of_many_jobs);
}

static void on_letter(void *context, const void *data, size_t bytes)
{
	struct process *process = context;
	const char *mail = data;

	if (bytes == MAIL_BYTES && mail[0] == process->mails && mail[bytes - 1] == process->mails)
		process->mails++;
}

static void send_mails(struct process *process)
{
	char *mail = malloc(MAIL_BYTES);

	if (process->rank == 1)
		ps_member_on_mail(process->member, on_letter, process);
	for (int i = 0; i < MAILS && process->roles == TIL_PS_WORKER && !process->rank; i++) {
		memset(mail, i, MAIL_BYTES);
		cr_expect_eq(ps_member_mail(process->member, TIL_PS_WORKER, 1, mail, MAIL_BYTES), 0);
		cr_expect_eq(ps_member_mail(process->member, TIL_PS_SERVER, 0, mail, MAIL_BYTES), 0);
	}
	cr_expect_eq(ps_member_mail(process->member, TIL_PS_SERVER, 1, mail, 0), -EINVAL);
	meet_all(process);
	if (process->roles == TIL_PS_SERVER)
		ps_member_on_mail(process->member, on_letter, process);
	if (process->rank || process->roles == TIL_PS_SERVER)
		cr_expect_eq(process->mails, MAILS, "mail sent before a barrier has arrived, in order, after it");
	free(mail);
	leave_job(process);
}

Test(member, large_mail_keeps_its_order_with_barriers_and_waits_for_a_handler)
{
	run_job(send_mails);
}

static void fail_in_worker_1(struct process *process)
{
	meet_all(process);
	if (process->rank)
		ps_member_fail(process->member, "no more data", false);
	else
		cr_expect_eq(ps_member_barrier(process->member, TIL_PS_WORKER | TIL_PS_SERVER, 0, 0), -ECONNABORTED);
	sem_wait(&process->failed);
	cr_expect(strstr(process->why, "worker 1 (pid") && strstr(process->why, "no more data"), "%s", process->why);
	cr_expect_eq(ps_member_status(process->member), -ECONNABORTED);
	ps_member_close(process->member);
}

Test(member, a_failure_ends_every_wait_with_one_cause)
{
	run_job(fail_in_worker_1);
}

static void interrupt_a_barrier(struct process *process)
{
	if (process->rank) {
		process->interrupted = true;
		cr_expect_eq(ps_member_barrier(process->member, TIL_PS_WORKER, 0, 0), -EINTR);
		process->interrupted = false;
	}
	meet_all(process);
	if (process->roles == TIL_PS_WORKER && !process->rank)
		cr_expect_eq(ps_member_barrier(process->member, TIL_PS_WORKER, 0, 1000000), -ETIMEDOUT);
	meet_all(process);
	leave_job(process);
}

Test(member, an_interrupted_barrier_is_withdrawn)
{
	run_job(interrupt_a_barrier);
}
