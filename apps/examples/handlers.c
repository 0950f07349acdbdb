/*
 * A server with a custom handler of each kind. The same program is the worker.
 *
 *   cc handlers.c $(pkg-config --cflags --libs tillite-ps) -o handlers
 *   export TILLITE_SCHEDULER=127.0.0.1:9400 TILLITE_WORKERS=2 TILLITE_SERVERS=1
 *   ./handlers server & ./handlers worker & ./handlers worker; wait
 */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <tillite/ps_call.h>

#define MAX_WORKERS 64

enum service {
	TAKE_TICKET,
	AGREE_ON_HIGHEST
};

static void answer(struct til_ps_incoming *call, uint64_t number)
{
	til_ps_reply(call, &(struct til_ps_message){{{&number, sizeof(number)}}}, NULL, NULL);
}

/* Runs in the poll loop, so it answers at once and never blocks. A server may have several loops. */
static void take_ticket(void *context, struct til_ps_incoming *call)
{
	answer(call, atomic_fetch_add((_Atomic uint64_t *)context, 1) + 1);
}

struct vote {
	struct til_ps_incoming *calls[MAX_WORKERS];
	int count, workers;
	uint64_t highest;
};

/* Runs on the handler thread, one call at a time. It keeps each call until every worker's has come. */
static void agree_on_highest(void *context, struct til_ps_incoming *call)
{
	struct vote *vote = context;
	uint64_t number;

	if (call->message.parts[0].bytes != sizeof(number) || vote->workers > MAX_WORKERS) {
		til_ps_refuse(call, "a vote is one 64-bit number, from each of at most 64 workers");
		return;
	}
	memcpy(&number, call->message.parts[0].data, sizeof(number));
	if (vote->count == 0 || number > vote->highest)
		vote->highest = number;
	vote->calls[vote->count++] = call;
	if (vote->count == vote->workers) {
		while (vote->count)
			answer(vote->calls[--vote->count], vote->highest);
	}
}

static int serve(struct til_ps *ps)
{
	static _Atomic uint64_t tickets;
	static struct vote vote;

	vote.workers = til_ps_worker_count(ps);
	return til_ps_handle(ps, TAKE_TICKET, TIL_PS_IN_LOOP, take_ticket, (void *)&tickets) ||
	       til_ps_handle(ps, AGREE_ON_HIGHEST, TIL_PS_ON_THREAD, agree_on_highest, &vote) ||
	       til_ps_serve(ps, TIL_NEVER);
}

static int ask(struct til_ps *ps, enum service service, uint64_t question, uint64_t *number)
{
	struct til_ps_message message = {{{&question, sizeof(question)}}}, reply = {{{number, sizeof(*number)}}};
	struct til_ps_request *request;

	return til_ps_call(ps, 0, service, &message, &reply, NULL, &request) || til_ps_wait(request);
}

static int work(struct til_ps *ps)
{
	uint64_t ticket, highest;

	if (ask(ps, TAKE_TICKET, 0, &ticket) || ask(ps, AGREE_ON_HIGHEST, ticket, &highest))
		return 1;
	printf("ticket %" PRIu64 " of %" PRIu64 "\n", ticket, highest);
	return 0;
}

int main(int argc, char **argv)
{
	bool is_server = argc > 1 && strcmp(argv[1], "server") == 0;
	struct til_ps_options options = {.size = sizeof(options), .roles = is_server ? TIL_PS_SERVER : TIL_PS_WORKER};
	struct til_ps *ps;
	int status = til_ps_open(&options, &ps);

	if (status == 0) {
		if (is_server ? serve(ps) : work(ps))
			til_ps_fail(ps, til_last_error());
		status = til_ps_close(ps);
	}
	if (status)
		fprintf(stderr, "handlers: %s\n", til_last_error());
	return status != 0;
}
