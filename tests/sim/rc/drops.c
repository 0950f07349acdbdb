/* Sound frames that come at the wrong time, or too many at once, are dropped and counted. */
#include "pair.h"

enum {
	ARP_MAC_LENGTH_AT = 18,
	BTH_PSN_AT = 9
};

struct recording {
	const struct sim_node *from;
	struct sim_frame frame; /* It points into the next member. */
	uint8_t bytes[TIL_MAX_FRAME];
};

static bool record_first_frame(void *context, struct sim_frame *frame)
{
	struct recording *recording = context;
	uint8_t *bytes = recording->bytes;

	if (frame->from != recording->from || recording->frame.length)
		return true;
	memcpy(bytes, frame->data, frame->length);
	recording->frame = (struct sim_frame){.data = bytes, .length = frame->length};
	if (frame->bth) {
		recording->frame.ip = bytes + (frame->ip - frame->data);
		recording->frame.bth = bytes + (frame->bth - frame->data);
	}
	return true;
}

/* Run one request from a to b, and keep the first frame that @from sends meanwhile. */
static void record(struct pair *pair, enum til_wr_opcode opcode, const struct end *from, struct recording *recording)
{
	*recording = (struct recording){.from = from->node};
	sim_set_filter(pair->sim, record_first_frame, recording);
	post(&pair->a, &pair->b, opcode, 0, 8);
	await_send(&pair->a, TIL_WC_SUCCESS);
}

/* The end gets no turn to transmit. */
static void replay(struct recording *recording, const struct end *to)
{
	struct til_frame frame = {recording->bytes, recording->frame.length};

	til_stack_receive(sim_stack(to->node), 0, &frame, 1, sim_now(to->sim));
}

Test(drops, an_ack_that_comes_again_is_stale)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct recording ack;

	record(pair, TIL_WR_RDMA_WRITE, &pair->b, &ack);
	replay(&ack, &pair->a);
	cr_expect_eq(counter(&pair->a, "drop_stale_response"), 1);
	pair_destroy(pair);
}

Test(drops, an_atomic_whose_result_is_forgotten_does_not_run_again)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	uint64_t before = til_load64(pair->b.memory);
	struct recording atomic;

	record(pair, TIL_WR_ATOMIC_FETCH_AND_ADD, &pair->a, &atomic);
	for (int i = 0; i < 1000; i++) {
		post(&pair->a, &pair->b, TIL_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
		await_send(&pair->a, TIL_WC_SUCCESS);
	}
	replay(&atomic, &pair->b);
	cr_expect_eq(counter(&pair->b, "drop_old_duplicate"), 1);
	cr_expect_eq(til_load64(pair->b.memory), before + 1001);
	pair_destroy(pair);
}

Test(drops, reads_beyond_the_room_for_their_answers_leave_the_connection_up)
{
	struct pair *pair = pair_create(&(struct pair_options){.selective = true});
	struct recording read;

	record(pair, TIL_WR_RDMA_READ, &pair->a, &read);
	for (uint8_t psn = 1; psn && !counter(&pair->b, "drop_no_resources"); psn++) {
		read.frame.bth[BTH_PSN_AT + 2] = psn;
		reseal(&read.frame);
		replay(&read, &pair->b);
	}
	cr_expect_eq(counter(&pair->b, "drop_no_resources"), 1);
	cr_expect_eq(til_qp_state(pair->b.qp), TIL_QP_RTS);
	pair_destroy(pair);
}

Test(drops, a_request_for_a_queue_pair_that_was_reset_or_on_a_link_that_is_down)
{
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct recording write;

	record(pair, TIL_WR_RDMA_WRITE, &pair->a, &write);
	require_success(til_qp_modify(pair->b.qp, TIL_QP_RESET, NULL));
	replay(&write, &pair->b);
	sim_set_link(pair->b.node, 0, false);
	replay(&write, &pair->b);
	cr_expect_eq(counter(&pair->b, "drop_qp_state"), 1);
	cr_expect_eq(counter(&pair->b, "drop_link_down"), 1);
	pair_destroy(pair);
}

Test(drops, arp_requests_that_are_malformed_or_come_faster_than_answers_leave)
{
	static const char who_has_b[] = "\xff\xff\xff\xff\xff\xff\x02\0\0\0\x77\x09\x08\x06" /* Ethernet */
	                                "\0\x01\x08\0\x06\x04\0\x01"                         /* A request */
	                                "\x02\0\0\0\x77\x09\x0a\0\0\x09"                     /* from 10.0.0.9 */
	                                "\0\0\0\0\0\0\x0a\0\0\x02";                          /* for 10.0.0.2 */
	struct pair *pair = pair_create(&(struct pair_options){0});
	struct recording arp = {.frame.length = sizeof(who_has_b)};

	memcpy(arp.bytes, who_has_b, sizeof(who_has_b));
	for (int i = 0; i < 100000; i++)
		replay(&arp, &pair->b);
	cr_expect_gt(counter(&pair->b, "drop_control_queue_full"), 0);
	arp.bytes[ARP_MAC_LENGTH_AT] = 8;
	replay(&arp, &pair->b);
	cr_expect_eq(counter(&pair->b, "drop_bad_neighbour_message"), 1);
	post(&pair->a, &pair->b, TIL_WR_RDMA_WRITE, 0, 8);
	await_send(&pair->a, TIL_WC_SUCCESS);
	pair_destroy(pair);
}
