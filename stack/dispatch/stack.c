/* Creating and destroying a stack with all its layers, and bringing its links up and down. */
#include "cm/cm.h"
#include "net/sharing.h"
#include <errno.h>
#include <stdio.h>
#include <tillite/fanout.h>

enum {
	HELD_PACKET_BUDGET = 2048,
	SMALLEST_LINK_MTU = 68,
	LARGEST_DSCP = 63,
	LARGEST_VLAN = 4094,
};

#define DEFAULT_PEER_TIMEOUT_NS UINT64_C(10000000000)
#define LONGEST_PEER_TIMEOUT_NS (UINT64_C(1) << 62)

static int read_options(struct til_stack_options *options, const struct til_stack_options *given)
{
	int error = til_options_copy(options, sizeof(*options), given, "til_stack_options");

	if (error)
		return error;
	if (!options->lcore_count)
		options->lcore_count = 1;
	options->address = til_with_default_port(options->address);
	if (!options->peer_timeout_ns)
		options->peer_timeout_ns = DEFAULT_PEER_TIMEOUT_NS;
	options->peer_timeout_ns = til_min(options->peer_timeout_ns, LONGEST_PEER_TIMEOUT_NS);
	if (options->lcore_count > TIL_MAX_LCORES || options->lcore >= options->lcore_count)
		return til_fail(-EINVAL, "lcore %u of %u is out of range; an endpoint has at most %d, counted from 0",
		                options->lcore, options->lcore_count, TIL_MAX_LCORES);
	if (options->sharing && (options->lcore_count > 1 || !til_is_slot_port(options->address.udp_port)))
		return til_fail(-EINVAL,
		                "a stack that shares its address needs one lcore, and a UDP port from %d to %d",
		                TIL_ROCE_UDP_PORT, TIL_ROCE_UDP_PORT + TIL_MAX_SLOTS - 1);
	if (options->dscp > LARGEST_DSCP)
		return til_fail(-EINVAL, "DSCP %u is out of range; use 0 to %d", options->dscp, LARGEST_DSCP);
	return 0;
}

static void on_neighbour_change(struct til_stack *stack)
{
	struct til_qp *qp;

	for (size_t at = 0; (qp = til_table_next(&stack->qps, &at));)
		til_path_refresh(qp);
	til_datagrams_retry(stack, NULL);
}

static int create_parts(struct til_stack *stack)
{
	if (til_table_init(&stack->qps, 24 - TIL_LCORE_BITS) || til_table_init(&stack->regions, 32))
		return til_fail(-ENOMEM, "no memory for a stack");
	int error = til_net_create(stack, on_neighbour_change);

	return error || (error = til_sharing_create(stack)) ? error : til_cm_create(stack);
}

int til_stack_create(const struct til_stack_options *options, struct til_stack **created)
{
	struct til_stack_options checked;
	int error = read_options(&checked, options);

	if (error)
		return error;
	struct til_stack *stack = calloc(1, sizeof(*stack));

	if (!stack)
		return til_fail(-ENOMEM, "no memory for a stack");
	stack->options = checked;
	stack->ipv4 = til_address_is_ipv4(&checked.address);
	stack->random_state = checked.seed;
	stack->random_state = til_random(&stack->random_state) ^ (uint64_t)checked.lcore << 56;
	stack->region_pool = (struct til_pool){sizeof(struct til_region), SIZE_MAX};
	stack->held_packets = (struct til_pool){sizeof(struct til_held), HELD_PACKET_BUDGET};
	stack->scoreboards = (struct til_pool){sizeof(struct til_scoreboard), SIZE_MAX};
	stack->unrouted_timer.fire = til_datagrams_on_timer;
	pthread_mutex_init(&stack->report_lock, NULL);
	error = create_parts(stack);
	if (error) {
		til_stack_destroy(stack);
		return error;
	}
	*created = stack;
	return 0;
}

static void destroy_objects(struct til_stack *stack)
{
	struct til_qp *qp;
	struct til_mr *mr;

	for (size_t at = 0; (qp = til_table_next(&stack->qps, &at));)
		til_qp_destroy(qp);
	for (size_t at = 0; (mr = til_table_next(&stack->regions, &at));)
		til_mr_deregister(mr);
	while (!LIST_EMPTY(&stack->fanouts))
		til_fanout_destroy(LIST_FIRST(&stack->fanouts));
	while (!LIST_EMPTY(&stack->srqs))
		til_srq_destroy(LIST_FIRST(&stack->srqs));
	while (!LIST_EMPTY(&stack->cqs))
		til_cq_destroy(LIST_FIRST(&stack->cqs));
	while (!LIST_EMPTY(&stack->pds))
		til_pd_destroy(LIST_FIRST(&stack->pds));
}

void til_stack_destroy(struct til_stack *stack)
{
	if (!stack)
		return;
	til_cm_free(stack);
	destroy_objects(stack);
	til_net_destroy(stack);
	for (unsigned i = 0; i < TIL_MAX_LINKS; i++) {
		if (stack->links[i])
			til_frame_queue_free(&stack->links[i]->control);
		free(stack->links[i]);
	}
	til_frame_queue_free(&stack->unrouted);
	free(stack->destinations);
	for (size_t i = 0; i < sizeof(stack->wqes) / sizeof(stack->wqes[0]); i++)
		til_slab_free(&stack->wqes[i]);
	til_pool_free(&stack->region_pool);
	til_pool_free(&stack->held_packets);
	til_pool_free(&stack->scoreboards);
	til_table_free(&stack->qps);
	til_table_free(&stack->regions);
	pthread_mutex_destroy(&stack->report_lock);
	free(stack);
}

static int read_link_options(struct til_link_options *options, const struct til_link_options *given)
{
	int error = til_options_copy(options, sizeof(*options), given, "til_link_options");

	if (error)
		return error;
	if (options->mtu < SMALLEST_LINK_MTU)
		return til_fail(-EINVAL, "a link's MTU of %u is too small for IP; give the interface's", options->mtu);
	if (options->vlan > LARGEST_VLAN)
		return til_fail(-EINVAL, "VLAN %u is out of range; use 1 to %d, or 0 for none", options->vlan,
		                LARGEST_VLAN);
	return 0;
}

int til_stack_link_up(struct til_stack *stack, unsigned index, const struct til_link_options *options)
{
	struct til_link_options checked;
	int error = read_link_options(&checked, options);
	struct til_qp *qp;

	if (error)
		return error;
	if (index >= TIL_MAX_LINKS)
		return til_fail(-EINVAL, "link %u is out of range; a stack has at most %d", index, TIL_MAX_LINKS);
	til_stack_link_down(stack, index, "the link was replaced");
	pthread_mutex_lock(&stack->report_lock);
	if (!stack->links[index])
		stack->links[index] = calloc(1, sizeof(struct til_link));
	pthread_mutex_unlock(&stack->report_lock);

	struct til_link *link = stack->links[index];

	if (!link)
		return til_fail(-ENOMEM, "no memory for a link");
	link->index = (uint8_t)index;
	link->options = checked;
	link->buffer_report = til_congestion_report_buffer(checked.receive_bytes);
	link->up = true;
	link->bypasses_cache = false;
	stack->links_up |= UINT64_C(1) << index;
	til_net_link_changed(stack, index);
	for (size_t at = 0; (qp = til_table_next(&stack->qps, &at));)
		til_path_link_up(qp, link);
	til_datagrams_retry(stack, NULL);
	return 0;
}

static void clear_tx_queue(struct til_tx_queue *queue)
{
	for (struct til_tx_entry *entry = queue->first; entry; entry = entry->next)
		entry->queued = false;
	*queue = (struct til_tx_queue){0};
}

void til_stack_link_bypass_cache(struct til_stack *stack, unsigned index, bool bypass)
{
	if (index < TIL_MAX_LINKS && stack->links[index])
		stack->links[index]->bypasses_cache = bypass;
}

void til_stack_link_down(struct til_stack *stack, unsigned index, const char *why)
{
	struct til_link *link = index < TIL_MAX_LINKS ? stack->links[index] : NULL;
	struct til_qp *qp;

	if (link && (link->up || why))
		snprintf(link->why_down, sizeof(link->why_down), "%s", why ? why : "");
	if (!link || !link->up)
		return;
	link->up = false;
	stack->links_up &= ~(UINT64_C(1) << index);
	stack->links_ready &= stack->links_up;
	clear_tx_queue(&link->acks);
	clear_tx_queue(&link->urgent);
	clear_tx_queue(&link->bulk);
	til_frame_queue_free(&link->control);
	til_net_link_changed(stack, index);
	for (size_t at = 0; (qp = til_table_next(&stack->qps, &at));)
		til_path_link_down(qp, link, why ? why : "the link went down");
	if (link->options.point_to_point)
		til_cm_lose_peer(stack, &link->options.peer, why ? why : "the link went down", true);
}

void til_stack_link_refused(struct til_stack *stack, const struct til_address *peer, const char *why)
{
	struct til_qp *qp;

	if (til_net_links_to(stack, peer))
		return;
	for (size_t at = 0; (qp = til_table_next(&stack->qps, &at));)
		if (til_path_awaits_link(qp, peer))
			til_path_lose_peer(qp, why);
	til_datagrams_retry(stack, peer);
	til_cm_lose_peer(stack, peer, why, false);
}

void til_stack_advance(struct til_stack *stack, uint64_t now_ns)
{
	stack->now_ns = now_ns;
	if (til_unlikely(til_timers_next(&stack->timers) <= now_ns))
		til_timers_run(&stack->timers, now_ns);
}

uint64_t til_stack_next_deadline(const struct til_stack *stack)
{
	return til_timers_next(&stack->timers);
}
