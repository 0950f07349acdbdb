#include "model.h"

#include <stdio.h>

#define SERVICE 18515
#define CONNECT_LIMIT_NS (600 * SIM_S)

static void give_up(struct sim_connection *connection, const char *why)
{
	connection->ended++;
	snprintf(connection->diagnosis, sizeof(connection->diagnosis), "%s", why ? why : "");
}

static void on_event(void *context, const struct til_cm_event *event)
{
	struct sim_connection *connection = context;

	if (event->type == TIL_CM_CONNECT_REQUEST) {
		connection->passive_id = event->id;
		if (til_cm_accept(event->id, connection->passive_qp, &connection->options))
			give_up(connection, til_last_error());
	} else if (event->type == TIL_CM_ESTABLISHED) {
		connection->established++;
	} else {
		give_up(connection, event->diagnosis);
	}
}

static bool is_settled(void *context)
{
	const struct sim_connection *connection = context;

	return connection->established == 2 || connection->ended;
}

bool sim_connect(struct sim_connection *connection)
{
	struct sim_node *passive = connection->passive_node;
	uint16_t service = SERVICE - SERVICE % passive->stack_count;
	struct til_cm_id *listener;

	connection->options.size = sizeof(connection->options);
	if (til_cm_listen(sim_stack(passive), service, on_event, connection, &listener)) {
		give_up(connection, til_last_error());
		return false;
	}
	if (til_cm_connect(connection->active_qp, sim_address(passive), service, &connection->options, on_event,
	                   connection, &connection->active_id))
		give_up(connection, til_last_error());
	if (!sim_run_until(passive->sim, is_settled, connection, CONNECT_LIMIT_NS))
		give_up(connection, "the connection manager gave no verdict");
	til_cm_destroy(listener);
	return !connection->ended;
}
