/* Links, lcores, the order of transmission, and frames that the network has changed. */
#include "pair.h"
#include "wire/packet.h"
#include <stdlib.h>
#include <tillite/crc.h>

static struct pair *pair_with_two_links(bool selective)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = selective, .unconnected = true});

	sim_add_shared_link(pair->a.node, true);
	sim_add_shared_link(pair->b.node, true);
	pair_connect(pair);
	return pair;
}

static unsigned link_of(const struct end *end)
{
	struct til_qp_report report;

	til_qp_report(end->qp, &report);
	return report.link;
}

Test(links, a_connection_outlives_its_link_and_returns_to_it)
{
	FOR_EACH_MODE(selective)
	{
		struct pair *pair = pair_with_two_links(selective);
		unsigned home = link_of(&pair->a);
		uint64_t before = til_load64(pair->b.memory);

		for (int i = 0; i < 100; i++) {
			post(&pair->a, &pair->b, TIL_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
			post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 8, 10000);
		}
		sim_run_for(pair->sim, 60 * SIM_US);
		sim_set_link(pair->a.node, home, false);
		sim_set_link(pair->b.node, link_of(&pair->b), false);
		for (int i = 0; i < 200; i++)
			await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_eq(til_load64(pair->b.memory), before + 100, "nothing ran twice");
		sim_set_link(pair->a.node, home, true);
		cr_expect_eq(link_of(&pair->a), home);
		pair_destroy(pair);
	}
}

struct dead_links {
	const struct sim_node *nodes[2];
	unsigned links[2];
};

static bool lose_on_dead_links(void *context, struct sim_frame *frame)
{
	const struct dead_links *dead = context;

	return frame->link != dead->links[frame->from == dead->nodes[1]];
}

Test(links, both_ends_leave_a_link_that_fails_without_saying_so)
{
	struct pair *pair = pair_with_two_links(true);

	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	await_send(&pair->a, TIL_WC_SUCCESS);
	struct dead_links dead = {{pair->a.node, pair->b.node}, {link_of(&pair->a), link_of(&pair->b)}};

	sim_set_filter(pair->sim, lose_on_dead_links, &dead);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 5000);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect(link_of(&pair->a) != dead.links[0] && link_of(&pair->b) != dead.links[1]);
	pair_destroy(pair);
}

Test(links, share_the_connections_of_each_priority)
{
	struct pair *pair = pair_with_two_links(true);
	unsigned counts[2][2] = {0};

	for (int i = 0; i < 8; i++) {
		struct pair *added = pair_add(pair, &(struct til_qp_options){.urgent = i % 2});

		counts[i % 2][link_of(&added->a)]++;
		free(added);
	}
	cr_expect(counts[0][0] == 2 && counts[1][0] == 2);
	pair_destroy(pair);
}

Test(links, with_none_up_a_request_waits_for_one_but_not_for_ever)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});

	sim_set_link(pair->a.node, 0, false);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	sim_run_for(pair->sim, SIM_S);
	sim_set_link(pair->a.node, 0, true);
	await_send(&pair->a, TIL_WC_SUCCESS);
	sim_set_link(pair->a.node, 0, false);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	await_send(&pair->a, TIL_WC_RETRY_EXC_ERR);
	expect_text(til_qp_diagnosis(pair->a.qp), "no link to the peer is up: the simulated cable was pulled");
	pair_destroy(pair);
}

static bool lose_requests_for_neighbours(void *context, struct sim_frame *frame)
{
	return frame->from != context || frame->data[0] != 0xff;
}

Test(links, a_responder_answers_before_it_has_resolved_its_peer)
{
	struct pair *pair = pair_create(&(struct pair_options){.unconnected = true});
	struct til_link_options link = {sizeof(link), .mtu = 4200, .point_to_point = true, *sim_address(pair->b.node)};

	/* With the peer's MAC given, the requester sends no ARP request for the responder to learn from. */
	memcpy(link.mac, sim_mac(pair->a.node, 0), 6);
	memcpy(link.peer_mac, sim_mac(pair->b.node, 0), 6);
	require_success(til_stack_link_up(sim_stack(pair->a.node), 0, &link));
	sim_set_filter(pair->sim, lose_requests_for_neighbours, pair->b.node);
	pair_connect(pair);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_eq(counter(&pair->a, "tx_packets"), 1);
	pair_destroy(pair);
}

Test(links, the_end_of_a_point_to_point_one_fails_even_an_idle_connection)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true, .direct = true});

	sim_set_link(pair->a.node, 1, false);
	sim_run_for(pair->sim, SIM_US);
	cr_expect_eq(pair->b.events[TIL_EVENT_QP_FATAL], 1);
	expect_text(til_qp_diagnosis(pair->b.qp), "cable was pulled");
	pair_destroy(pair);
}

Test(links, an_urgent_queue_pair_goes_before_a_busy_bulk_one)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct pair *urgent = pair_add(pair, &(struct til_qp_options){.urgent = true});

	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 1, 2048);
	post(&urgent->a, &urgent->b, TIL_WR_RDMA_WRITE, 2, 100000);
	cr_expect_eq(await_send(&pair->a, TIL_WC_SUCCESS).wr_id, 2);
	free(urgent);
	pair_destroy(pair);
}

static bool expect_port_for_lcore_3(void *context, struct sim_frame *frame)
{
	if (frame->bth && frame->from == context)
		cr_expect_eq(frame->bth[-7] % TIL_MAX_LCORES, 3, "the UDP source port names the lcore");
	return true;
}

static struct pair *connect_to_lcore_3(void)
{
	struct pair *pair = pair_create(&(struct pair_options){.node.stack.lcore_count = 4, .unconnected = true});
	struct til_qp_options options = {sizeof(options)};
	struct til_pd *pd;

	til_pd_create(sim_lcore(pair->b.node, 3), &pd);
	til_cq_create(sim_lcore(pair->b.node, 3), 1, &options.send_cq);
	options.recv_cq = options.send_cq;
	require_success(til_qp_create(pd, &options, &pair->b.qp));
	pair_connect(pair);
	return pair;
}

Test(lcores, a_frame_for_another_lcore_is_named_and_reaches_it)
{
	struct pair *pair = connect_to_lcore_3();

	sim_set_filter(pair->sim, expect_port_for_lcore_3, pair->a.node);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 0);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_gt(counter(&pair->b, "strays"), 0);
	pair_destroy(pair);
}

static bool damage_first_packet(void *context, struct sim_frame *frame)
{
	bool *done = context;

	if (frame->bth && !*done)
		frame->data[frame->length - 1] ^= 1;
	*done |= frame->bth != NULL;
	return true;
}

Test(lcores, only_the_owner_checks_the_icrc_of_a_frame_that_is_handed_over)
{
	struct pair *pair = connect_to_lcore_3();
	bool damaged = false;

	sim_set_filter(pair->sim, damage_first_packet, &damaged);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 0);
	await_send(&pair->a, TIL_WC_SUCCESS);
	cr_expect_eq(counter(&pair->b, "rx_icrc_encapsulated"), 0, "lcore 0 has not looked");
	cr_expect_geq(counter(&pair->b, "strays"), 2, "lcore 3 refused the first copy");
	pair_destroy(pair);
}

static void fix_ipv4_checksum(uint8_t *ip)
{
	struct til_ipv4 *header = (void *)ip;

	header->checksum = 0;
	header->checksum = (uint16_t)~til_ipv4_sum(ip);
}

static bool act_as_router_and_nic(void *context, struct sim_frame *frame)
{
	(void)context;
	if (!frame->bth)
		return true;
	frame->bth[1] |= 0x40; /* MigReq */
	frame->bth[2] = 0x7f;  /* A limited member of the partition. */
	reseal(frame);
	frame->bth[4] |= 0xc0; /* FECN and BECN */
	frame->ip[1] |= TIL_ECN_MARKED;
	if (frame->ip[0] >> 4 == 6) {
		frame->ip[7]--;
	} else {
		frame->ip[8]--;
		fix_ipv4_checksum(frame->ip);
	}
	return true;
}

Test(frames, that_routers_and_nics_have_marked_are_accepted)
{
	for (int ipv6 = 0; ipv6 < 2; ipv6++) {
		struct pair *pair = pair_create(&(struct pair_options){.sim.ipv6 = ipv6, .node.vlan = 9});

		sim_set_filter(pair->sim, act_as_router_and_nic, NULL);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 5000);
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_eq(counter(&pair->a, "roce_adp_retrans"), 0);
		pair_destroy(pair);
	}
}

struct damage {
	const char *counter;
	unsigned at; /* From the IP header. */
	uint8_t flip;
	bool repaired;
};

static bool damage_once(void *context, struct sim_frame *frame)
{
	struct damage *damage = context;

	frame->ip[damage->at] ^= damage->flip;
	damage->flip = 0;
	if (damage->repaired) {
		fix_ipv4_checksum(frame->ip);
		reseal(frame);
	}
	return true;
}

Test(frames, that_are_wrong_are_dropped_and_counted_by_reason)
{
	struct damage damages[] = {
	        {"rx_icrc_encapsulated", 57, 1},      {"drop_ip_header", 10, 1},
	        {"drop_ip_header", 6, 0x20, true},    {"drop_truncated", 2, 1, true},
	        {"drop_wrong_peer", 15, 8, true},     {"drop_wrong_address", 19, 8, true},
	        {"drop_other_protocol", 23, 1, true}, {"drop_bad_length", 25, 4, true},
	        {"drop_bad_opcode", 28, 0x20, true},  {"drop_bad_version", 29, 1, true},
	        {"drop_bad_pkey", 31, 1, true},       {"drop_unknown_qp", 33, 1, true},
	};

	for (struct damage *damage = damages; damage < damages + sizeof(damages) / sizeof(damages[0]); damage++) {
		struct pair *pair = pair_create(&(struct pair_options){0});

		sim_set_filter(pair->sim, damage_once, damage);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
		await_send(&pair->a, TIL_WC_SUCCESS);
		cr_expect_eq(counter(&pair->b, damage->counter), 1, "%s", damage->counter);
		cr_expect_eq(counter(&pair->b, "rx_packets"), 1, "%s", damage->counter);
		pair_destroy(pair);
	}
}

Test(links, a_cause_that_comes_after_the_link_went_down_is_in_the_error)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});

	til_stack_link_down(sim_stack(pair->a.node), 0, NULL);
	til_stack_link_down(sim_stack(pair->a.node), 0, "the device was removed");
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	await_send(&pair->a, TIL_WC_RETRY_EXC_ERR);
	expect_text(til_qp_diagnosis(pair->a.qp), "the device was removed");
	pair_destroy(pair);
}

static bool anywhere(void *context, const void *payload, size_t length)
{
	(void)context, (void)payload, (void)length;
	return true;
}

Test(frames, may_leave_a_large_payload_where_it_lies)
{
	struct pair *pair = pair_create(&(struct pair_options){.unconnected = true});
	struct til_link_options link = {sizeof(link), .mtu = 4200, .point_to_point = true, *sim_address(pair->b.node),
	                                .reads_in_place = anywhere};
	uint8_t bytes[2][TIL_MAX_FRAME], whole[TIL_MAX_FRAME];
	struct til_frame frames[2] = {{bytes[0]}, {bytes[1]}};

	require_success(til_stack_link_up(sim_stack(pair->a.node), 1, &link));
	pair_connect(pair);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 1024 + 10);
	cr_assert_eq(til_stack_transmit(sim_stack(pair->a.node), 1, frames, 2, sim_now(pair->sim)), 2);
	cr_expect(frames[0].external == pair->a.memory && frames[0].external_length == 1024);
	cr_expect_eq(frames[1].external_length, 0, "a small payload is copied");

	memcpy(whole, bytes[0], frames[0].length);
	memcpy(whole + frames[0].length, frames[0].external, 1024);
	memcpy(whole + frames[0].length + 1024, bytes[0] + frames[0].length, TIL_ICRC_SIZE);
	frames[0] = (struct til_frame){whole, (uint16_t)(frames[0].length + 1024 + TIL_ICRC_SIZE)};
	til_stack_receive(sim_stack(pair->b.node), 0, frames, 2, sim_now(pair->sim));
	cr_expect_arr_eq(pair->b.memory, pair->a.memory, 1024 + 10);
	pair_destroy(pair);
}

/* How many frames the first node sends before it must hear from its peer. */
static unsigned drain(const struct pair *pair)
{
	struct til_stack *stack = sim_stack(pair->a.node);
	uint8_t bytes[TIL_MAX_FRAME];
	unsigned count = 0;

	while (til_stack_links_ready(stack))
		count += til_stack_transmit(stack, (unsigned)__builtin_ctzll(til_stack_links_ready(stack)),
		                            &(struct til_frame){.data = bytes}, 1, sim_now(pair->sim));
	return count;
}

Test(links, bulk_keeps_a_point_to_point_queue_short_only_just_after_an_urgent_packet)
{
	for (int is_recent = 0; is_recent < 2; is_recent++) {
		struct pair *pair =
		        pair_create(&(struct pair_options){.selective = true, .direct = true, .memory_size = 1 << 20});
		struct pair *urgent = pair_add(pair, &(struct til_qp_options){.urgent = true});

		post(&urgent->a, &urgent->b, TIL_WR_RDMA_WRITE, 0, 64);
		sim_run_for(pair->sim, is_recent ? SIM_MS : 20 * SIM_MS);
		post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 1 << 20);
		cr_expect_eq(drain(pair), is_recent ? 32 : 112);
		free(urgent);
		pair_destroy(pair);
	}
}

Test(links, a_read_behind_unsignalled_writes_leaves_at_once_beside_urgent_packets)
{
	struct pair *pair =
	        pair_create(&(struct pair_options){.selective = true, .direct = true, .memory_size = 1 << 20});
	struct pair *urgent = pair_add(pair, &(struct til_qp_options){.urgent = true});
	struct til_sge sge;
	struct til_send_wr write = request_for(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 64, &sge);

	post(&urgent->a, &urgent->b, TIL_WR_RDMA_WRITE, 0, 64);
	sim_run_for(pair->sim, SIM_MS);
	write.flags = 0;
	for (int i = 0; i < 28; i++)
		post_request(&pair->a, &write);
	post(&pair->a, &pair->b, TIL_WR_RDMA_READ, 4096, 1 << 19);
	cr_expect_gt(drain(pair), 28);
	free(urgent);
	pair_destroy(pair);
}
