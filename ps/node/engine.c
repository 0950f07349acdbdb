/* A node in a real process: its ports are an engine's or a verbs device's, and threads run its loops and its member. */
#include "node/node.h"

#include "transport/outbox.h"
#include <stdio.h>
#include <string.h>

#define CAUSE_WAIT_NS UINT64_C(2000000000)

static int create_segment(void *ps, size_t bytes, struct til_segment_offer *offer, struct til_segment **segment)
{
	return til_segment_create(((struct til_ps *)ps)->loops->lcore, bytes, offer, segment);
}

static int open_segment(void *ps, const struct til_segment_offer *offer, size_t bytes, struct til_segment **segment)
{
	return til_segment_open(((struct til_ps *)ps)->loops->lcore, offer, bytes, segment);
}

static const struct ps_segment_ops segment_ops = {create_segment,     open_segment,           til_segment_withdraw,
                                                  til_segment_memory, til_segment_wake_owner, til_segment_close};

static struct til_stack *stack_of(struct til_ps *ps, uint32_t lcore)
{
	return til_lcore_stack(til_engine_lcore(ps->engine, lcore));
}

static int reach(struct til_ps *ps, const char *card, uint64_t timeout_ns, struct til_address *address)
{
	return til_engine_reach(ps->engine, card, timeout_ns, address);
}

static int register_memory(struct til_ps *ps, const void *address, size_t bytes)
{
	return til_engine_register_memory(ps->engine, address, bytes);
}

static void deregister_memory(struct til_ps *ps, const void *address)
{
	til_engine_deregister_memory(ps->engine, address);
}

static void close_engine(struct til_ps *ps)
{
	til_engine_close(ps->engine);
}

static int open_engine(struct til_ps *ps)
{
	char name[32];
	struct til_engine_options options = {
	        .size = sizeof(options),
	        .settings = ps->settings,
	        .name = name,
	        .lcores = ps_node_loops_needed(ps),
	        .busy_threads_on_host = ps->info->busy_threads_on_host,
	        .metrics_socket = ps->metrics_socket,
	};
	struct til_engine *engine;
	int status;

	snprintf(name, sizeof(name), "%s-%d",
	         ps->info->is_reader      ? "reader"
	         : ps_node_has_worker(ps) ? "worker"
	                                  : "server",
	         til_ps_rank(ps));
	status = til_engine_open(&options, &engine);
	if (status)
		return status;
	ps->engine = engine;
	ps->endpoint = (struct ps_endpoint){
	        .card = til_engine_card(engine),
	        .ring_depth = til_engine_ring_depth(engine),
	        .receive_bytes = til_engine_receive_bytes(engine),
	        .send_depth = PS_MAX_CREDITS,
	        .segments = til_settings_number(ps->settings, "host-collectives") ? &segment_ops : NULL,
	        .stack = stack_of,
	        .reach = reach,
	        .register_memory = til_engine_has_zero_copy(engine) ? register_memory : NULL,
	        .deregister_memory = til_engine_has_zero_copy(engine) ? deregister_memory : NULL,
	        .close = close_engine,
	};
	return 0;
}

/* A verbs device finds its own way to the address, with which a card begins. */
static int reach_on_verbs(struct til_ps *ps, const char *card, uint64_t timeout_ns, struct til_address *address)
{
	char text[TIL_CARD_MAX];

	(void)ps, (void)timeout_ns;
	snprintf(text, sizeof(text), "%.*s", (int)strcspn(card, " "), card);
	return til_address_parse(text, address);
}

static int open_endpoint(struct til_ps *ps)
{
	if (!ps_node_has_worker(ps) || strcmp(til_settings_text(ps->settings, "transport"), "verbs") != 0)
		return open_engine(ps);
	if (ps->info->lcores)
		return til_fail(-EINVAL, "a worker on the verbs transport cannot host a shard; give the job a server");
	ps->endpoint = (struct ps_endpoint){.reach = reach_on_verbs};
	return 0;
}

static bool is_connected(void *worker)
{
	return ps_worker_is_connected(worker);
}

/* A host that has already exited has usually told the scheduler why, and that is the better error. */
static int explain_exited_host(struct til_ps *ps)
{
	char cause[TIL_ERROR_MAX];

	snprintf(cause, sizeof(cause), "%s", til_last_error());
	if (ps_member_await_end(ps->member, CAUSE_WAIT_NS) == -ECONNABORTED)
		return -ECONNABORTED;
	return til_fail(-ECONNREFUSED, "%s", cause);
}

int ps_node_start(struct til_ps *ps)
{
	struct ps_member_events events;
	int status = ps_node_check_checkpoint_dir(ps);

	if (!status && ps_node_loops_needed(ps))
		status = open_endpoint(ps);
	if (!status)
		status = ps_node_assemble(ps, &events);
	if (!status && ps->engine) {
		status = til_engine_add_metrics(ps->engine, ps_node_report, ps);
		ps->shows_metrics = !status;
	}
	if (!status)
		status = ps_member_start(ps->member, ps->info->lcores ? ps->endpoint.card : "", &events);
	if (status || !ps_node_has_worker(ps))
		return status;
	status = ps_node_connect(ps);
	if (status == -ECONNREFUSED)
		return explain_exited_host(ps);
	return status ? status : ps_node_await(ps, is_connected, ps->loops->worker, "the connections to the servers");
}

void ps_node_stop(struct til_ps *ps)
{
	if (ps->shows_metrics)
		til_engine_remove_metrics(ps->engine, ps_node_report, ps);
	ps_node_dismantle(ps);
}
