/* til_ps_drain(): the client's side of scheduler/draining.c. */
#include "cluster/launch/plan.h"
#include "cluster/sockets.h"
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

/* For one request. Once the drain is accepted, `timeout` is allowed for a scheduler that is started again. */
#define ANSWER_NS UINT64_C(5000000000)

enum {
	ASK_AGAIN_MS = 50
};

static bool await_socket(int fd, short events, uint64_t deadline_ns)
{
	struct pollfd wait = {.fd = fd, .events = events};

	while (poll(&wait, 1, ps_milliseconds_until(deadline_ns)) <= 0)
		if (til_clock_ns() >= deadline_ns)
			return false;
	return true;
}

/* Returns a descriptor, or a negative errno. */
static int dial(const struct ps_plan *plan, uint64_t deadline_ns)
{
	struct addrinfo *addresses;
	int fd = ps_resolve(plan->host, plan->port, &addresses);

	if (fd)
		return fd;
	for (const struct addrinfo *address = addresses; address; address = address->ai_next) {
		if ((fd = ps_socket_begin_connect(address)) < 0)
			continue;
		int status = await_socket(fd, POLLOUT, deadline_ns) ? ps_socket_finish_connect(fd) : -ETIMEDOUT;

		if (!status)
			break;
		close(fd);
		fd = status;
	}
	freeaddrinfo(addresses);
	return fd < 0 ? til_fail(fd, "%s", strerror(-fd)) : fd;
}

static bool await_answer(int fd, struct ps_bytes *in, struct ps_message *answer, uint64_t deadline_ns)
{
	char data[512];
	int whole;

	while (!(whole = ps_message_peek(in, PS_MAX_SHORT_BODY, answer))) {
		ssize_t bytes = await_socket(fd, POLLIN, deadline_ns) ? recv(fd, data, sizeof(data), MSG_DONTWAIT) : 0;

		if (bytes <= 0 || til_clock_ns() >= deadline_ns)
			return false;
		ps_bytes_append(in, data, (size_t)bytes);
	}
	return whole > 0 && (answer->type == PS_REPLY || answer->type == PS_REFUSED) && answer->status <= 0;
}

static int ask(struct ps_plan *plan, struct ps_message *request)
{
	uint64_t deadline_ns = til_clock_ns() + ANSWER_NS;
	struct ps_bytes body = {0}, out = {0}, in = {0};
	int fd = dial(plan, deadline_ns), status;
	struct ps_message answer;
	char why[TIL_ERROR_MAX];

	if (fd < 0)
		return til_fail(-ECONNREFUSED, "no scheduler answers at %s: %s; check `scheduler`", plan->address,
		                til_last_error());
	ps_code_hello(&(struct ps_codec){.out = &body}, &plan->hello);
	ps_message_put_body(&out, *request, &body);
	ps_socket_flush(fd, &out);
	if (await_answer(fd, &in, &answer, deadline_ns)) {
		request->role = answer.role ? answer.role : request->role;
		status = answer.status ? til_fail(answer.status, "%s", ps_message_text(&answer, why, sizeof(why))) : 0;
	} else {
		status = til_fail(-ECONNREFUSED,
		                  "what listens at %s does not answer as a tillite scheduler of this release",
		                  plan->address);
	}
	close(fd);
	ps_bytes_free(&out);
	ps_bytes_free(&in);
	return status;
}

static int drain(struct ps_plan *plan, uint32_t rank, uint64_t deadline_ns)
{
	struct ps_message request = {
	        .type = PS_DRAIN, .id = PS_CONTROL_MAGIC, .rank = rank, .number = PS_CONTROL_VERSION};
	uint64_t patience_ns = 0;

	for (;;) {
		int status = ask(plan, &request);
		bool is_away = (status == -ECONNREFUSED || status == -EAGAIN) && til_clock_ns() < patience_ns;

		if (status == -EINPROGRESS)
			patience_ns = ps_after(til_clock_ns(), plan->config.timeout_ns);
		if ((status != -EINPROGRESS && !is_away) || til_clock_ns() >= deadline_ns)
			return status;
		poll(NULL, 0, ASK_AGAIN_MS);
	}
}

int til_ps_drain(const struct til_settings *settings, int rank, uint64_t wait_ns)
{
	struct til_settings *copy;
	struct ps_plan plan;

	if (rank < 0)
		return til_fail(-EINVAL, "%d is no server's rank", rank);
	int status = til_settings_copy(settings, &copy);

	if (status)
		return status;
	/* Like a reader, the caller is no part of the job's shape. */
	status = ps_plan_make(copy, TIL_PS_READER, &plan);
	til_settings_free(copy);
	return status ? status : drain(&plan, (uint32_t)rank, ps_after(til_clock_ns(), wait_ns));
}
