/* Peers that are not tillite, made by changing messages on the wire. */
#include "ends.h"

TestSuite(cm_foreign, .fini = end_scene);

static bool strip_tags(void *context, struct sim_frame *frame)
{
	struct cm_mad *mad = mad_in(frame);

	(void)context;
	if (!mad)
		return true;
	if (be16toh(mad->attribute) == CM_REQ)
		mad->req.tag_key = (struct cm_tag_key){0};
	if (be16toh(mad->attribute) == CM_REP)
		mad->rep.tag_key = (struct cm_tag_key){0};
	reseal(frame);
	return true;
}

Test(cm_foreign, a_peer_without_the_tag_gets_plain_rc_and_a_smaller_mtu_by_rejection)
{
	set_scene((struct scene){.server.port.mtu = 1500});
	sim_set_filter(sim, strip_tags, NULL);
	connect_ends();
	cr_expect(!agreed(&client).extensions && !agreed(&server).extensions);
	cr_expect(til_qp_path_mtu(client.qp) == 1024 && til_qp_path_mtu(server.qp) == 1024);
	cr_expect_eq(counter(&server, "cm_rejects_sent"), 1, "the rejection names the MTU to ask for");
}

struct change {
	size_t offset;
	uint8_t value;
	unsigned reason; /* 0: the request is dropped. */
};

static bool change_request(void *context, struct sim_frame *frame)
{
	const struct change *change = context;
	struct cm_mad *mad = mad_in(frame);

	if (mad && be16toh(mad->attribute) == CM_REQ) {
		((uint8_t *)mad)[change->offset] = change->value;
		reseal(frame);
	}
	return true;
}

Test(cm_foreign, a_faulty_request_is_refused_for_its_reason_and_never_reaches_the_program)
{
	static struct change changes[] = {
	        {offsetof(struct cm_mad, class_version), 1, 0},
	        {offsetof(struct cm_mad, req.service_id) + 5, 0x3f, TIL_CM_REJECT_NO_LISTENER},
	        {offsetof(struct cm_mad, req.remote_timeout5_transport2_flow1), 2, TIL_CM_REJECT_TRANSPORT},
	        {offsetof(struct cm_mad, req.remote_gid) + 15, 99, TIL_CM_REJECT_ADDRESS},
	        {offsetof(struct cm_mad, req.ip.ip_version), 0x50, TIL_CM_REJECT_ADDRESS},
	        {offsetof(struct cm_mad, req.mtu4_rdc1_rnr_retries3), 0x67, TIL_CM_REJECT_PATH_MTU},
	};

	for (size_t i = 0; i < sizeof(changes) / sizeof(*changes); i++) {
		set_scene((struct scene){0});
		client.options.path_mtu = 1024;
		sim_set_filter(sim, change_request, &changes[i]);
		start_connecting();
		await_event(&client, changes[i].reason ? TIL_CM_REJECTED : TIL_CM_UNREACHABLE);
		cr_expect_eq(client.last.reject_reason, changes[i].reason, "change %zu", i);
		cr_expect_eq(server.events[TIL_CM_CONNECT_REQUEST], 0);
		cr_expect_eq(counter(&server, "drop_cm_unsupported") > 0, !changes[i].reason, "change %zu", i);
	}
}

Test(cm_foreign, only_the_peer_with_both_ids_and_the_queue_pair_can_disconnect)
{
	set_scene((struct scene){0});
	connect_ends();
	for (int wrong = 3; wrong >= 0; wrong--) {
		struct til_address source = *sim_address(client.node);
		struct cm_mad request = cm_message(client.id, CM_DREQ);

		cm_put24(request.dreq.remote_qp_num, til_qp_num(server.qp) ^ (wrong == 1));
		request.sender_id ^= wrong == 2;
		source.ip[15] ^= wrong == 3 ? 0x80 : 0;
		til_cm_receive(server.stack, &source, (const uint8_t *)&request);
		cr_expect_eq(server.events[TIL_CM_DISCONNECTED], wrong == 0, "case %d", wrong);
	}
	cr_expect_eq(counter(&server, "drop_cm_unexpected"), 1, "the one with the wrong queue pair");
}

Test(cm_foreign, a_request_that_could_not_be_answered_never_reaches_the_program)
{
	struct til_address beyond_the_prefix;

	set_scene((struct scene){0});
	start_connecting();
	til_address_parse("192.0.2.7", &beyond_the_prefix);
	til_cm_receive(server.stack, &beyond_the_prefix, (const uint8_t *)&client.id->sent);
	cr_expect_eq(counter(&server, "drop_cm_no_route"), 1);
	cr_expect_eq(server.events[TIL_CM_CONNECT_REQUEST], 0);
}

Test(cm_foreign, a_flood_of_requests_takes_bounded_memory)
{
	set_scene((struct scene){0});
	server.hesitates = true;
	start_connecting();
	for (uint32_t i = 1; i <= 2 * CM_MAX_PENDING; i++) {
		struct cm_mad request = client.id->sent;

		request.sender_id = i;
		cm_put24(request.req.qp_num, i);
		til_cm_receive(server.stack, sim_address(client.node), (const uint8_t *)&request);
	}
	cr_expect_eq(server.stack->cm->id_count, CM_MAX_PENDING);
	cr_expect_geq(counter(&server, "drop_cm_backlog"), CM_MAX_PENDING);
}
