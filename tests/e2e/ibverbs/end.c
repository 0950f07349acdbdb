#include "end.h"

struct end end_open(bool with_srq)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct end end = {.memory = calloc(1, MEMORY_SIZE)};
	struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_ACCESS};

	check(devices && devices[0] && !strcmp(ibv_get_device_name(devices[0]), "tillite0"));
	check(end.context = ibv_open_device(devices[0]));
	ibv_free_device_list(devices);
	check(end.pd = ibv_alloc_pd(end.context));
	check(end.channel = ibv_create_comp_channel(end.context));
	check(end.cq = ibv_create_cq(end.context, 2 * QUEUE_DEPTH, NULL, end.channel, 0));
	check(end.mr = ibv_reg_mr(end.pd, end.memory, MEMORY_SIZE, ALL_ACCESS));
	if (with_srq)
		check(end.srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {QUEUE_DEPTH, 1}}));
	check(end.qp = ibv_create_qp(
	              end.pd, &(struct ibv_qp_init_attr){
	                              NULL, end.cq, end.cq, end.srq, {QUEUE_DEPTH, QUEUE_DEPTH, 1, 1}, IBV_QPT_RC}));
	check(!ibv_modify_qp(end.qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	end.own =
	        (struct end_address){.qp_num = end.qp->qp_num, .rkey = end.mr->rkey, .address = (uintptr_t)end.memory};
	check(!ibv_query_gid(end.context, 1, 0, &end.own.gid));
	return end;
}

void end_connect(struct end *end, const struct end_address *peer)
{
	struct ibv_qp_attr attributes = {
	        .qp_state = IBV_QPS_RTR,
	        .path_mtu = IBV_MTU_1024,
	        .dest_qp_num = peer->qp_num,
	        .ah_attr = {.grh.dgid = peer->gid, .is_global = 1, .port_num = 1},
	        .max_rd_atomic = 1,
	        .max_dest_rd_atomic = 1,
	        .min_rnr_timer = 12,
	        .timeout = 19,
	        .retry_cnt = 7,
	        .rnr_retry = 7,
	};

	end->peer = *peer;
	check(!ibv_modify_qp(end->qp, &attributes,
	                     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
	                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attributes.qp_state = IBV_QPS_RTS;
	check(!ibv_modify_qp(end->qp, &attributes,
	                     IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
	                             IBV_QP_MAX_QP_RD_ATOMIC));
}

void end_post(struct end *end, enum ibv_wr_opcode opcode, uint32_t length, unsigned flags)
{
	struct ibv_sge sge = {(uintptr_t)end->memory, length, end->mr->lkey};
	struct ibv_send_wr *bad, wr = {.sg_list = &sge,
	                               .num_sge = 1,
	                               .opcode = opcode,
	                               .send_flags = flags,
	                               .wr.rdma = {end->peer.address, end->peer.rkey}};

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.compare_add = 1;
		wr.wr.atomic.rkey = end->peer.rkey;
	}
	check(!ibv_post_send(end->qp, &wr, &bad));
}

void end_post_receive(struct end *end)
{
	struct ibv_sge sge = {(uintptr_t)end->memory, MEMORY_SIZE, end->mr->lkey};
	struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};

	check(!(end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad)));
}

struct ibv_wc end_await(struct end *end, enum ibv_wc_status status)
{
	struct ibv_wc wc;
	int taken;

	while (!(taken = ibv_poll_cq(end->cq, 1, &wc)))
		;
	if (taken == 1 && wc.status != status)
		fprintf(stderr, "the completion says: %s\n", ibv_wc_status_str(wc.status));
	check(taken == 1 && wc.status == status);
	return wc;
}
