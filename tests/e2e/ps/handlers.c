/* Every process is a worker and a server. */
#include "scenarios.h"

#include <unistd.h>

enum {
	DOUBLE,
	MEET,
	SLOW
};

static void double_in_loop(void *ps, struct til_ps_incoming *call)
{
	*(int *)call->message.parts[0].data *= 2;
	FAILS(til_ps_barrier(ps), -EDEADLK, "TIL_PS_ON_THREAD");
	OK(til_ps_reply(call, &call->message, NULL, NULL));
}

/* Keeps each call until every worker's has come, and answers each with the number of the last. */
static void meet_on_thread(void *ps, struct til_ps_incoming *call)
{
	static struct til_ps_incoming *kept[16];
	static int count;
	struct til_ps_message reply = {{{&count, sizeof(count)}}};

	kept[count++] = call;
	for (int i = 0; count == til_ps_worker_count(ps) && i < count; i++)
		OK(til_ps_reply(kept[i], &reply, NULL, NULL));
}

static const char *long_reason(void)
{
	static _Thread_local char reason[400];

	return memset(reason, 'x', sizeof(reason) - 1);
}

static void wait_for_flag(void *flag, struct til_ps_incoming *call)
{
	while (!*(_Atomic bool *)flag)
		usleep(100);
	OK(til_ps_refuse(call, long_reason()));
}

static int ask(struct til_ps *ps, int server, unsigned service, int number)
{
	struct til_ps_message message = {{{&number, sizeof(number)}}};
	struct til_ps_request *request;

	OK(til_ps_call(ps, server, service, &message, &message, NULL, &request));
	OK(til_ps_wait(request));
	return number;
}

void handlers(void)
{
	struct til_ps *ps = join(TIL_PS_WORKER | TIL_PS_SERVER);
	int next = (til_ps_rank(ps) + 1) % til_ps_server_count(ps);
	static _Atomic bool flag;
	struct til_ps_request *slow;

	/* This call arrives before its handler, and then blocks that handler's thread while the loop goes on. */
	OK(til_ps_call(ps, til_ps_server_rank(ps), SLOW, NULL, NULL, NULL, &slow));
	OK(til_ps_handle(ps, DOUBLE, TIL_PS_IN_LOOP, double_in_loop, ps));
	EXPECT(ask(ps, next, DOUBLE, 1) == 2);
	OK(til_ps_barrier(ps));
	OK(til_ps_handle(ps, SLOW, TIL_PS_ON_THREAD, wait_for_flag, &flag));
	OK(til_ps_handle(ps, MEET, TIL_PS_ON_THREAD, meet_on_thread, ps));
	for (int i = 0; i < 300; i++)
		EXPECT(ask(ps, i % til_ps_server_count(ps), DOUBLE, i) == 2 * i);
	EXPECT(til_ps_wait_for(slow, 1000000) == -EAGAIN);
	OK(til_ps_barrier(ps));
	flag = true;
	FAILS(til_ps_wait(slow), -EREMOTEIO, long_reason());
	EXPECT(ask(ps, 0, MEET, 0) == til_ps_worker_count(ps));
	OK(til_ps_close(ps));
}
