/* A member's life: joining, starting and closing. */
#include "cluster/member/internal.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LINGER_NS (1000 * PS_MILLISECOND)

struct ps_member *ps_member_new(const struct til_ps_options *options)
{
	struct ps_member *member = calloc(1, sizeof(*member));

	if (!member || (member->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) {
		free(member);
		return NULL;
	}
	member->fd = -1;
	if (options)
		member->options = *options;
	member->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	member->mail_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
	member->changed = member->tasks_changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
	LIST_INSERT_HEAD(&member->requests, &member->checkpoint, link);
	return member;
}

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
	member->has_network_port = ps_plan_has_network_port(settings);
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
	unsigned roles = member->options.roles ? member->options.roles : TIL_PS_WORKER;
	int status = (member->options.serves_checkpoints ? ps_plan_make_serving : ps_plan_make)(settings, roles,
	                                                                                        &member->plan);

	if (status)
		return status;
	if (member->plan.hello.roles != TIL_PS_SERVER)
		create_marker(settings, "joining", -1);
	if ((status = ps_join_scheduler(member)))
		return status;
	create_marker(settings, "formed", -1);
	create_marker(settings, "worker", member->welcome.membership.worker_rank);
	if ((status = adopt_job_settings(member, settings)) ||
	    (status = til_thread_start(&member->control_thread, "til-control", ps_control_run, member))) {
		ps_member_fail(member, til_last_error(), false);
		return status;
	}
	member->has_control_thread = true;
	return 0;
}

int ps_member_join(struct til_settings *settings, const struct til_ps_options *options, struct ps_member **result)
{
	struct ps_member *member = ps_member_new(options);

	if (!member)
		return til_fail(-errno, "cannot join the job: %s", strerror(errno));
	int status = enter(member, settings);

	if (status)
		ps_member_close(member);
	else
		*result = member;
	return status;
}

const struct ps_membership *ps_member_info(const struct ps_member *member)
{
	return &member->welcome.membership;
}

int ps_member_start(struct ps_member *member, const char *endpoint_address, const struct ps_member_events *events)
{
	const struct ps_membership *info = ps_member_info(member);

	member->events = *events;
	if (info->lcores) {
		int status = til_thread_start(&member->background_thread, "til-background", ps_background_run, member);

		if (status)
			return status;
		member->has_background_thread = true;
		for (uint32_t rank = 0; rank < info->worker_count; rank++)
			events->presence(events->context, rank, PS_WORKER_JOINED, 0);
	}
	pthread_mutex_lock(&member->lock);
	member->started = true;
	ps_control_send_locked(member, &(struct ps_message){.type = PS_START,
	                                                    .status = !member->has_network_port,
	                                                    .body = endpoint_address,
	                                                    .bytes = strlen(endpoint_address)});
	int status = ps_member_wait(member, &member->has_hosts, TIL_NEVER);

	pthread_mutex_unlock(&member->lock);
	return status;
}

const struct ps_host *ps_member_hosts(const struct ps_member *member, uint32_t *count)
{
	*count = member->host_count;
	return member->hosts;
}

const struct ps_partition_map *ps_member_first_map(const struct ps_member *member)
{
	return member->first_map;
}

/* Sends GOODBYE and closes. Mail may be queued before it, so this waits for as long as the socket takes bytes. */
static void say_goodbye(struct ps_member *member)
{
	struct pollfd wait = {.fd = member->fd, .events = POLLOUT};

	ps_control_send(member, &(struct ps_message){.type = PS_GOODBYE});
	while (!member->disconnected && ps_bytes_size(&member->out) && !member->out.broken &&
	       poll(&wait, 1, LINGER_NS / PS_MILLISECOND) > 0)
		ps_socket_flush(member->fd, &member->out);
	ps_socket_close(member->fd);
}

void ps_member_close(struct ps_member *member)
{
	pthread_mutex_lock(&member->lock);
	member->closing = true;
	pthread_cond_signal(&member->tasks_changed);
	pthread_mutex_unlock(&member->lock);
	if (member->has_control_thread) {
		eventfd_write(member->wake_fd, 1);
		pthread_join(member->control_thread, NULL);
	}
	if (member->has_background_thread)
		pthread_join(member->background_thread, NULL);
	if (member->fd >= 0)
		say_goodbye(member);
	if (member->scheduler_thread)
		ps_scheduler_thread_finish(member->scheduler_thread);
	close(member->wake_fd);
	ps_bytes_free(&member->in);
	ps_bytes_free(&member->out);
	ps_bytes_free(&member->tasks);
	ps_bytes_free(&member->early_mail);
	free(member->hosts);
	free(member->first_map);
	free(member);
}

void ps_member_close_in_child(struct ps_member *member)
{
	/* Already closed by an earlier fork. The descriptor numbers may belong to other files by now. */
	if (member->fd < 0)
		return;
	close(member->fd);
	close(member->wake_fd);
	member->fd = -1;
	if (member->scheduler_thread)
		ps_scheduler_thread_close_in_child(member->scheduler_thread);
}
