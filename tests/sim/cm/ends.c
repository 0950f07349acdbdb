#include "ends.h"

#include <tillite/counters.h>
#include <tillite/crc.h>

struct sim *sim;
struct end client, server;

static void count_message(void *context, const struct til_payload *payload)
{
	((struct end *)context)->messages += (payload->flags & TIL_PAYLOAD_LAST) != 0;
}

void make_qp(struct end *end)
{
	struct til_qp_options options = {.size = sizeof(options),
	                                 .send_cq = end->cq,
	                                 .recv_sink = count_message,
	                                 .context = end,
	                                 .signal_all = true};

	if (!end->qp && til_qp_create(end->pd, &options, &end->qp))
		cr_assert_fail("%s", til_last_error());
}

void post_send(struct end *end, uint32_t length)
{
	static uint8_t bytes[16384];
	struct til_send_wr wr = {.opcode = TIL_WR_SEND, .sges = &(struct til_sge){bytes, length}, .sge_count = 1};

	cr_assert_eq(til_qp_post_send(end->qp, &wr, 1), 1, "%s", til_last_error());
}

void accept_request(void)
{
	make_qp(&server);
	if (til_cm_accept(server.id, server.qp, &server.options))
		cr_assert_fail("%s", til_last_error());
	if (server.sends_at_once)
		post_send(&server, 5000);
}

void record_event(void *context, const struct til_cm_event *event)
{
	struct end *end = context;

	end->events[event->type]++;
	end->last = *event;
	if (event->private_length)
		memcpy(end->private_data, event->private_data, event->private_length);
	if (event->diagnosis)
		snprintf(end->diagnosis, sizeof(end->diagnosis), "%s", event->diagnosis);
	if (event->type == TIL_CM_CONNECT_REQUEST) {
		end->id = event->id;
		if (!end->hesitates)
			accept_request();
	}
	if (event->type == TIL_CM_ESTABLISHED && end == &client && end->sends_at_once)
		post_send(end, 5000);
}

static void add_end(struct end *end, const struct sim_node_options *options)
{
	*end = (struct end){.node = sim_add_node(sim, options), .options.size = sizeof(end->options)};
	end->stack = sim_lcore(end->node, options->stack.lcore_count ? SERVICE % options->stack.lcore_count : 0);
	cr_assert_eq(til_pd_create(end->stack, &end->pd), 0);
	cr_assert_eq(til_cq_create(end->stack, 64, &end->cq), 0);
}

void set_scene(struct scene scene)
{
	end_scene();
	til_log_set_level(TIL_LOG_ERROR);
	sim = sim_create(&scene.sim);
	add_end(&client, &scene.client);
	add_end(&server, &scene.server);
	cr_assert_eq(til_cm_listen(server.stack, SERVICE, record_event, &server, &(struct til_cm_id *){NULL}), 0);
}

void end_scene(void)
{
	if (sim)
		sim_destroy(sim);
	sim = NULL;
}

void start_connecting(void)
{
	make_qp(&client);
	if (til_cm_connect(client.qp, sim_address(server.node), SERVICE, &client.options, record_event, &client,
	                   &client.id))
		cr_assert_fail("%s", til_last_error());
}

static bool is_positive(void *count)
{
	return *(unsigned *)count > 0;
}

void await_event(struct end *end, enum til_cm_event_type type)
{
	if (!sim_run_until(sim, is_positive, &end->events[type], 60 * SIM_S))
		cr_assert_fail("the %s had no event %d: \"%s\"", end == &client ? "client" : "server", type,
		               end->diagnosis);
}

void connect_ends(void)
{
	start_connecting();
	await_event(&client, TIL_CM_ESTABLISHED);
	await_event(&server, TIL_CM_ESTABLISHED);
}

void hang_up(struct end *end)
{
	til_cm_destroy(end->id);
	if (end->qp)
		til_qp_destroy(end->qp);
	end->id = NULL;
	end->qp = NULL;
	memset(end->events, 0, sizeof(end->events));
}

uint64_t counter(const struct end *end, const char *name)
{
	struct til_counters counters;

	cr_assert_geq(til_counter_find(name), 0, "there is no counter %s", name);
	til_stack_read_counters(end->stack, &counters);
	return counters.values[til_counter_find(name)];
}

struct til_qp_attributes agreed(const struct end *end)
{
	return end->id->attributes;
}

struct cm_mad *mad_in(const struct sim_frame *frame)
{
	if (!frame->bth || frame->dest_qp != TIL_CM_QPN)
		return NULL;
	return (struct cm_mad *)(frame->bth + sizeof(struct til_bth) + sizeof(struct til_deth));
}

void reseal(struct sim_frame *frame)
{
	til_icrc_seal(frame->ip, (size_t)((uint8_t *)(mad_in(frame) + 1) - frame->ip), NULL, 0);
}
