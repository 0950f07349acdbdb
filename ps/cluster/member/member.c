/* A member that has a socket and threads: joining, starting and closing. */
#include "cluster/member/driver.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int adopt_job_settings(struct ps_member *member, struct til_settings *settings)
{
	struct ps_control_welcome *welcome = &member->welcome;

	/* This process's own `checkpoint-dir` wins, because its host may mount the shared folder elsewhere. */
	const char *dir =
	        *member->plan.hello.checkpoints.dir ? member->plan.hello.checkpoints.dir : welcome->checkpoint_dir;
	int status = *dir ? til_settings_set(settings, "checkpoint-dir", dir) : 0;

	if (status || member->plan.hello.roles == TIL_PS_SCHEDULER)
		return status;
	/* Readers may come from wherever the scheduler can be reached, even if all the servers are on one host. */
	if (member->plan.hello.serves_checkpoints && !*welcome->scheduler_address)
		ps_plan_listening_address(&member->plan, welcome->scheduler_address);
	if (member->plan.hello.serves_checkpoints && *welcome->scheduler_address)
		welcome->membership.one_host = false;
	status = ps_plan_choose_port(settings, welcome, member->plan.hello.from_address);
	member->lacks_network_port = !ps_plan_has_network_port(settings);
	return status;
}

/* Records how far joining has come, so that `tillite run` knows if the job still waits for a process that exited. */
static void create_marker(const struct til_settings *settings, const char *mark, int number)
{
	const char *dir = til_settings_text(settings, "runtime-dir");
	char path[PS_PATH_SIZE];

	/* It fails harmlessly under any other launcher, which makes no such folder. */
	if (*dir && snprintf(path, sizeof(path), number < 0 ? "%s/marks/%s" : "%s/marks/%s-%d", dir, mark, number) <
	                    PS_PATH_SIZE)
		mknod(path, S_IFREG | 0600, 0);
}

static int enter(struct ps_member *member, struct til_settings *settings)
{
	const struct ps_control_hello *hello = &member->plan.hello;
	int status;

	/* tillite-server starts whatever the workers' program does, so its joining says nothing about that program. */
	if (hello->roles != TIL_PS_SERVER && (hello->roles != TIL_PS_SCHEDULER || hello->replicas < 2))
		create_marker(settings, "joining", -1);
	if ((status = ps_join_scheduler(member)))
		return status;
	create_marker(settings, "formed", -1);
	create_marker(settings, "worker", member->welcome.membership.worker_rank);
	create_marker(settings, "server", member->welcome.membership.server_rank);
	if (hello->roles == TIL_PS_SCHEDULER)
		create_marker(settings, "scheduler", 0);
	if ((status = adopt_job_settings(member, settings)) ||
	    (status = til_thread_start(&member->driver->control_thread, "til-control", ps_control_run, member))) {
		ps_member_fail(member, til_last_error(), false);
		return status;
	}
	member->driver->has_control_thread = true;
	return 0;
}

static struct ps_member *new_with_driver(const struct ps_plan *plan, const struct til_ps_options *options)
{
	struct ps_member_driver *driver = calloc(1, sizeof(*driver));
	struct ps_member *member = driver ? ps_member_new(plan, options) : NULL;

	if (member && (driver->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0) {
		driver->fd = -1;
		ps_control_attach(member, driver);
		return member;
	}
	if (member)
		ps_member_free(member);
	free(driver);
	return NULL;
}

int ps_member_join(struct til_settings *settings, const struct til_ps_options *options, struct ps_member **result)
{
	unsigned roles = options && options->roles ? options->roles : TIL_PS_WORKER;
	struct ps_plan plan;
	int status =
	        (options && options->serves_checkpoints ? ps_plan_make_serving : ps_plan_make)(settings, roles, &plan);

	if (status)
		return status;
	struct ps_member *member = new_with_driver(&plan, options);

	if (!member)
		return til_fail(-errno, "cannot join the job: %s", strerror(errno));
	status = enter(member, settings);
	if (status)
		ps_member_close(member);
	else
		*result = member;
	return status;
}

int ps_member_start(struct ps_member *member, const char *endpoint_address, const struct ps_member_events *events)
{
	struct ps_member_driver *driver = member->driver;
	int status;

	if (ps_member_info(member)->lcores) {
		if ((status =
		             til_thread_start(&driver->background_thread, "til-background", ps_background_run, member)))
			return status;
		driver->has_background_thread = true;
	}
	ps_member_begin_start(member, endpoint_address, events);
	pthread_mutex_lock(&member->lock);
	status = ps_member_wait(member, &member->has_hosts, TIL_NEVER);
	pthread_mutex_unlock(&member->lock);
	return status;
}

static const struct ps_checkpoint_stats *scheduler_stats(const struct ps_member *member)
{
	const struct ps_scheduler_thread *thread = member->driver ? member->driver->scheduler_thread : NULL;

	return thread ? ps_scheduler_thread_checkpoint_stats(thread) : NULL;
}

const struct ps_checkpoint_stats *ps_member_checkpoint_stats(const struct ps_member *member)
{
	return *member->welcome.checkpoint_dir ? scheduler_stats(member) : NULL;
}

const uint64_t *ps_member_skipped_checkpoints(const struct ps_member *member)
{
	return scheduler_stats(member) ? &scheduler_stats(member)->failed : NULL;
}

static void close_driver(struct ps_member *member)
{
	struct ps_member_driver *driver = member->driver;

	pthread_mutex_lock(&member->lock);
	member->closing = true;
	pthread_cond_signal(&member->tasks_changed);
	pthread_mutex_unlock(&member->lock);
	if (driver->has_control_thread) {
		ps_control_wake(member);
		pthread_join(driver->control_thread, NULL);
	}
	if (driver->has_background_thread)
		pthread_join(driver->background_thread, NULL);
	ps_control_close(member);
	if (driver->scheduler_thread)
		ps_scheduler_thread_finish(driver->scheduler_thread);
	close(driver->wake_fd);
	free(driver);
}

void ps_member_close(struct ps_member *member)
{
	if (member->driver)
		close_driver(member);
	ps_member_free(member);
}

void ps_member_close_in_child(struct ps_member *member)
{
	struct ps_member_driver *driver = member->driver;

	/* Already closed by an earlier fork. The descriptor numbers may belong to other files by now. */
	if (driver->wake_fd < 0)
		return;
	if (driver->fd >= 0)
		close(driver->fd);
	close(driver->wake_fd);
	driver->fd = driver->wake_fd = -1;
	if (driver->scheduler_thread)
		ps_scheduler_thread_close_in_child(driver->scheduler_thread);
}
