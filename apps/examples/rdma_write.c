/*
 * The stack alone: open an engine, connect two of its queue pairs, and WRITE from one to the other.
 *
 *   cc rdma_write.c $(pkg-config --cflags --libs tillite) -o rdma_write
 *   ./rdma_write
 */
#include <stdlib.h>
#include <tillite/engine.h>
#include <tillite/verbs.h>

static void check(int status)
{
	if (status < 0) {
		fprintf(stderr, "%s\n", til_last_error());
		exit(1);
	}
}

/* Two processes would tell each other their locators and queue-pair numbers, or would use tillite/cm.h. */
static void connect_to(struct til_engine *engine, struct til_qp *qp, const char *locator, uint32_t qp_num)
{
	struct til_qp_attributes attributes = {
	        .size = sizeof(attributes),
	        .dest_qp_num = qp_num,
	        .access = TIL_ACCESS_REMOTE_WRITE,
	        .timeout = 18,
	        .retry_cnt = 7,
	};

	check(til_engine_reach(engine, locator, 10000000000, &attributes.peer));
	til_lcore_receive(til_engine_lcore(engine, 0));
	check(til_qp_modify(qp, TIL_QP_RTS, &attributes));
}

int main(void)
{
	char message[] = "hello", target[sizeof(message)] = "";
	struct til_engine *engine;
	struct til_pd *pd;
	struct til_cq *cq;
	struct til_mr *mr;
	struct til_qp *a, *b;
	struct til_wc wc;

	check(til_engine_open(NULL, &engine)); /* The TILLITE_* variables choose the profile and the interface. */
	struct til_lcore *lcore = til_engine_lcore(engine, 0);

	check(til_pd_create(til_lcore_stack(lcore), &pd));
	check(til_cq_create(til_lcore_stack(lcore), 16, &cq));
	check(til_mr_register(pd, target, sizeof(target), TIL_ACCESS_REMOTE_WRITE, &mr));

	struct til_qp_options options = {.size = sizeof(options), .send_cq = cq, .recv_cq = cq};

	check(til_qp_create(pd, &options, &a));
	check(til_qp_create(pd, &options, &b));
	connect_to(engine, a, til_engine_card(engine), til_qp_num(b));
	connect_to(engine, b, til_engine_card(engine), til_qp_num(a));

	struct til_send_wr write = {
	        .sges = &(struct til_sge){message, sizeof(message), TIL_LKEY_ANY},
	        .sge_count = 1,
	        .opcode = TIL_WR_RDMA_WRITE,
	        .flags = TIL_SEND_SIGNALED,
	        .remote_address = (uintptr_t)target,
	        .rkey = mr->rkey,
	};

	check(til_qp_post_send(a, &write, 1));
	/* Frames move only while some thread drives the lcore. */
	while (!til_cq_poll(cq, &wc, 1)) {
		til_lcore_receive(lcore);
		til_lcore_transmit(lcore);
	}
	printf("%s: the target holds \"%s\"\n", til_wc_status_str(wc.status), target);
	til_engine_close(engine);
	return wc.status != TIL_WC_SUCCESS;
}
