/* The path check of <tillite/path.h>. A timer repeats the current step until that has passed or failed. */
#include "cm/cm.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <tillite/path.h>

#define TICK_NS (2 * NET_MS)
#define DEFAULT_STEP_NS NET_S
/* How long to wait for a second ARP reply, which would show that two hosts have the address. */
#define CONFLICT_WAIT_NS (50 * NET_MS)

struct til_path_check {
	struct til_stack *stack;
	struct til_address peer;
	struct til_timer tick;
	enum til_path_step step;
	uint64_t step_limit_ns;
	uint64_t waited_ns;
	struct til_path_result results[TIL_PATH_STEPS];

	struct til_pd *pd;
	struct til_cq *cq;
	struct til_qp *qp;
	struct til_cm_id *id;
	struct path_offer offer;
	unsigned completions;
	uint8_t sent[PATH_TRANSFER_BYTES];
	uint8_t read[PATH_TRANSFER_BYTES];
};

/* Record the current step's result. A failure ends the check, except that of the ping, which networks often filter. */
TIL_PRINTF(3, 4)
static void conclude(struct til_path_check *check, enum til_path_verdict verdict, const char *format, ...)
{
	struct til_path_result *result = &check->results[check->step];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(result->text, sizeof(result->text), format, arguments);
	va_end(arguments);
	result->verdict = verdict;
	check->step = verdict == TIL_PATH_FAILED && check->step != TIL_PATH_ECHO ? TIL_PATH_STEPS : check->step + 1;
	check->waited_ns = 0;
}

static bool is_overdue(const struct til_path_check *check)
{
	return check->waited_ns >= check->step_limit_ns;
}

static void check_link(struct til_path_check *check, const struct net_path *path)
{
	const struct til_stack *stack = check->stack;
	char cause[TIL_ERROR_MAX];

	if (stack->links_up) {
		const struct til_link *link = path->link ? path->link : stack->links[__builtin_ctzll(stack->links_up)];

		conclude(check, TIL_PATH_PASSED, "up as %s, with MTU %u",
		         net_address_text(&stack->options.address).text, link->options.mtu);
	} else if (is_overdue(check) && net_explain_route(path, cause, sizeof(cause))) {
		conclude(check, TIL_PATH_FAILED, "%s", cause);
	}
}

static void check_route(struct til_path_check *check, const struct net_path *path)
{
	char cause[TIL_ERROR_MAX];

	if (net_explain_route(path, cause, sizeof(cause)))
		conclude(check, TIL_PATH_FAILED, "%s", cause);
	else if (path->link->options.point_to_point)
		conclude(check, TIL_PATH_PASSED, "a link of its own");
	else if (net_next_hop(check->stack, path->link, check->peer.ip) != check->peer.ip)
		conclude(check, TIL_PATH_PASSED, "through the gateway %s",
		         net_ip_text(path->link->options.gateway).text);
	else
		conclude(check, TIL_PATH_PASSED, "%s",
		         path->link->options.driver_resolves ? "the kernel's" : "on the same network");
}

static void check_neighbour(struct til_path_check *check, const struct net_path *path)
{
	char cause[TIL_ERROR_MAX];

	if (!path->next_hop)
		conclude(check, TIL_PATH_SKIPPED, "%s",
		         path->link && path->link->options.sockets ? "the kernel finds it" : "this link needs none");
	else if (net_is_silent(path->next_hop) ? !is_overdue(check) : check->waited_ns < CONFLICT_WAIT_NS)
		return;
	else if (net_explain_neighbour(path, cause, sizeof(cause)))
		conclude(check, TIL_PATH_FAILED, "%s", cause);
	else
		conclude(check, TIL_PATH_PASSED, "%s is at %s", net_ip_text(path->next_hop->ip).text,
		         net_mac_text(path->next_hop->mac).text);
}

static void check_echo(struct til_path_check *check, const struct net_path *path)
{
	char cause[TIL_ERROR_MAX];

	if (!path->next_hop || path->link->options.driver_resolves)
		conclude(check, TIL_PATH_SKIPPED, "this link carries no ICMP for tillite");
	else if (net_echoes_answered(path->far_end))
		conclude(check, TIL_PATH_PASSED, "answered in %.0f us",
		         (double)path->far_end->echo_round_trip_ns / 1e3);
	else if (net_explain_icmp_error(path, cause, sizeof(cause)))
		conclude(check, TIL_PATH_FAILED, "%s", cause);
	else if (is_overdue(check))
		conclude(check, TIL_PATH_FAILED,
		         "%s does not answer echoes: it is down, has no route back, or ICMP is filtered",
		         net_ip_text(check->peer.ip).text);
}

static void check_largest_frame(struct til_path_check *check, const struct net_path *path)
{
	uint32_t path_mtu = til_stack_path_mtu(check->stack, &check->peer);
	char cause[TIL_ERROR_MAX];

	if (check->results[TIL_PATH_ECHO].verdict != TIL_PATH_PASSED)
		conclude(check, TIL_PATH_SKIPPED, "without echoes, the transfer tries it");
	else if (!net_explain_large_frames(path, path_mtu, cause, sizeof(cause)))
		conclude(check, TIL_PATH_PASSED, "%u bytes, for path MTU %u",
		         til_ip_packet_size(check->stack->ipv4, path_mtu), path_mtu);
	else if (is_overdue(check))
		conclude(check, TIL_PATH_FAILED, "%s", cause);
}

static void skip_failed_echo(struct til_path_check *check)
{
	struct til_path_result *echo = &check->results[TIL_PATH_ECHO];

	if (echo->verdict == TIL_PATH_FAILED) {
		echo->verdict = TIL_PATH_SKIPPED;
		snprintf(echo->text, sizeof(echo->text), "ICMP is filtered, which does no harm");
	}
}

static void on_connection_event(void *context, const struct til_cm_event *event)
{
	struct til_path_check *check = context;

	if (check->step != TIL_PATH_CONNECTION)
		return;
	if (event->type != TIL_CM_UNREACHABLE)
		skip_failed_echo(check);
	if (event->type == TIL_CM_ESTABLISHED) {
		uint32_t own = til_stack_path_mtu(check->stack, &check->peer), agreed = til_qp_path_mtu(check->qp);

		memcpy(&check->offer, event->private_data, sizeof(check->offer));
		conclude(check, TIL_PATH_PASSED, "established with path MTU %u%s", agreed,
		         agreed < own ? ", as the peer's MTU is smaller than this end's" : "");
	} else if (event->reject_reason == TIL_CM_REJECT_NO_LISTENER) {
		conclude(check, TIL_PATH_PASSED, "a connection manager answers");
		conclude(check, TIL_PATH_SKIPPED,
		         "the peer is not tillite; try `tillite perf rping` against its rping");
	} else {
		conclude(check, TIL_PATH_FAILED, "%s", event->diagnosis);
	}
}

static int start_connecting(struct til_path_check *check)
{
	struct til_cm_options options = {.size = sizeof(options), .timeout_ns = check->step_limit_ns};
	int error = til_pd_create(check->stack, &check->pd);

	if (!error)
		error = til_cq_create(check->stack, 4, &check->cq);

	struct til_qp_options queues = {.size = sizeof(queues),
	                                .send_cq = check->cq,
	                                .recv_cq = check->cq,
	                                .send_depth = 2,
	                                .signal_all = true};

	if (!error)
		error = til_qp_create(check->pd, &queues, &check->qp);
	return error ? error
	             : til_cm_connect(check->qp, &check->peer, CM_PATH_SERVICE, &options, on_connection_event, check,
	                              &check->id);
}

static void check_connection(struct til_path_check *check, const struct net_path *path)
{
	(void)path;
	if (!check->id && start_connecting(check))
		conclude(check, TIL_PATH_FAILED, "%s", til_last_error());
}

static int start_transfer(struct til_path_check *check)
{
	const struct til_sge out = {check->sent, PATH_TRANSFER_BYTES, TIL_LKEY_ANY};
	const struct til_sge in = {check->read, PATH_TRANSFER_BYTES, TIL_LKEY_ANY};
	const struct til_send_wr wrs[] = {
	        {.opcode = TIL_WR_SEND, .sges = &out, .sge_count = 1},
	        {.opcode = TIL_WR_RDMA_READ,
	         .sges = &in,
	         .sge_count = 1,
	         .remote_address = be64toh(check->offer.address),
	         .rkey = be32toh(check->offer.rkey)},
	};

	path_fill_pattern(check->sent);

	int posted = til_qp_post_send(check->qp, wrs, 2);

	return posted < 0 ? posted : 0;
}

static void check_transfer(struct til_path_check *check, const struct net_path *path)
{
	struct til_wc wcs[2];
	int count = check->waited_ns ? til_cq_poll(check->cq, wcs, 2) : start_transfer(check);

	(void)path;
	for (int i = 0; i < count; i++)
		check->completions += wcs[i].status == TIL_WC_SUCCESS;
	if (count < 0)
		conclude(check, TIL_PATH_FAILED, "%s", til_last_error());
	else if (check->completions == 2 && memcmp(check->sent, check->read, PATH_TRANSFER_BYTES) == 0)
		conclude(check, TIL_PATH_PASSED, "%u KiB each way, checked", PATH_TRANSFER_BYTES / 1024);
	else if (check->completions == 2)
		conclude(check, TIL_PATH_FAILED, "the bytes read are not the ones that the peer holds");
	else if (til_qp_state(check->qp) == TIL_QP_ERROR)
		conclude(check, TIL_PATH_FAILED, "%s", til_qp_diagnosis(check->qp));
	else if (is_overdue(check))
		conclude(check, TIL_PATH_FAILED,
		         "MTU mismatch: the path drops large frames, as small ones made the connection and those of %u "
		         "bytes do not %s; give every interface and switch on the way that MTU, or lower `mtu`",
		         til_ip_packet_size(check->stack->ipv4, til_qp_path_mtu(check->qp)),
		         check->completions ? "come back" : "arrive");
}

static const struct {
	const char *name;
	void (*run)(struct til_path_check *check, const struct net_path *path);
} steps[TIL_PATH_STEPS] = {
        {"link", check_link},
        {"route", check_route},
        {"neighbour", check_neighbour},
        {"echo", check_echo},
        {"largest frame", check_largest_frame},
        {"connection", check_connection},
        {"transfer", check_transfer},
};

static void on_tick(struct til_timer *timer)
{
	struct til_path_check *check = til_container_of(timer, struct til_path_check, tick);
	enum til_path_step step = check->step;

	if (step >= TIL_PATH_NEIGHBOUR && step <= TIL_PATH_LARGEST_FRAME)
		net_suspect_all(check->stack, &check->peer);
	if (step < TIL_PATH_STEPS) {
		struct net_path path = net_path_to(check->stack, &check->peer);

		steps[step].run(check, &path);
	}
	if (check->step == step)
		check->waited_ns += TICK_NS;
	if (check->step < TIL_PATH_STEPS)
		til_timer_set(&check->stack->timers, timer, check->stack->now_ns + TICK_NS);
	else if (check->id && check->id->qp)
		til_cm_disconnect(check->id);
}

int til_path_check_start(struct til_stack *stack, const struct til_address *peer, uint64_t step_timeout_ns,
                         struct til_path_check **out)
{
	struct til_path_check *check = calloc(1, sizeof(*check));

	if (!check)
		return til_fail(-ENOMEM, "out of memory for a path check");
	check->stack = stack;
	check->peer = til_with_default_port(*peer);
	check->step_limit_ns = step_timeout_ns ? step_timeout_ns : DEFAULT_STEP_NS;
	check->tick.fire = on_tick;
	for (unsigned step = 0; step < TIL_PATH_STEPS; step++)
		check->results[step] =
		        (struct til_path_result){steps[step].name, TIL_PATH_SKIPPED, "an earlier step failed"};
	til_timer_set(&stack->timers, &check->tick, stack->now_ns);
	*out = check;
	return 0;
}

const struct til_path_result *til_path_check_result(const struct til_path_check *check, enum til_path_step step)
{
	return check->step == TIL_PATH_STEPS && step < TIL_PATH_STEPS ? &check->results[step] : NULL;
}

void til_path_check_destroy(struct til_path_check *check)
{
	if (!check)
		return;
	til_timer_cancel(&check->stack->timers, &check->tick);
	til_cm_destroy(check->id);
	if (check->qp)
		til_qp_destroy(check->qp);
	if (check->cq)
		til_cq_destroy(check->cq);
	if (check->pd)
		til_pd_destroy(check->pd);
	free(check);
}
