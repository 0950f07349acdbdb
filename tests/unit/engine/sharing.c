/* Engines that share one address, as the processes of a host do, and find each other by queue-pair number. */
#include "support.h"

#include <tillite/host.h>
#include <tillite/verbs.h>
#include <unistd.h>

enum {
	PROCESSES = 3,
	QKEY = 0x1111,
	GRH = 40
};

struct process {
	struct til_engine *engine;
	struct til_pd *pd;
	struct til_cq *cq;
};

static struct process processes[PROCESSES];
static char own_ip[32];

/* Each test has an address of its own, and so all of its slots. */
static int try_sharing(const char *udp_port, struct til_engine **engine)
{
	snprintf(own_ip, sizeof(own_ip), "127.%d.%d.%d", 64 + (getpid() >> 16), getpid() >> 8 & 255, getpid() & 255);

	struct til_settings *settings =
	        settings_with(SETTINGS("interface", "lo", "address", own_ip, "udp-port", udp_port));
	struct til_engine_options options = {.size = sizeof(options), .settings = settings, .shares_address = true};
	int status = til_engine_open(&options, engine);

	til_settings_free(settings);
	return status;
}

static void start(struct process *process)
{
	cr_assert_eq(try_sharing("", &process->engine), 0, "%s", til_last_error());

	struct til_stack *stack = til_lcore_stack(til_engine_lcore(process->engine, 0));

	cr_assert(!til_pd_create(stack, &process->pd) && !til_cq_create(stack, 64, &process->cq));
}

static void stop(struct process *process)
{
	til_engine_close(process->engine);
	process->engine = NULL;
}

static void start_all(void)
{
	for (unsigned i = 0; i < PROCESSES; i++)
		start(&processes[i]);
}

static void stop_all(void)
{
	for (unsigned i = 0; i < PROCESSES; i++)
		stop(&processes[i]);
}

static int poll_all(void)
{
	for (struct process *process = processes; process < processes + PROCESSES; process++) {
		if (!process->engine)
			continue;
		til_lcore_receive(til_engine_lcore(process->engine, 0));
		til_lcore_transmit(til_engine_lcore(process->engine, 0));
	}
	return usleep(100);
}

static struct til_qp *make_qp(const struct process *process, enum til_qp_type type)
{
	struct til_qp_options options = {
	        .size = sizeof(options), .type = type, .send_cq = process->cq, .recv_cq = process->cq, .qkey = QKEY};
	struct til_qp *qp;

	cr_assert_eq(til_qp_create(process->pd, &options, &qp), 0, "%s", til_last_error());
	return qp;
}

static struct til_address gid_of(const char *ip)
{
	struct til_address gid;

	cr_assert_eq(til_address_parse(ip, &gid), 0);
	gid.udp_port = 0;
	return gid;
}

static void connect_to(struct til_qp *qp, const char *ip, uint32_t qp_num)
{
	struct til_qp_attributes attributes = {.size = sizeof(attributes),
	                                       .peer = gid_of(ip),
	                                       .dest_qp_num = qp_num,
	                                       .path_mtu = 1024,
	                                       .rnr_retry = 7};

	cr_assert_eq(til_qp_modify(qp, TIL_QP_RTS, &attributes), 0, "%s", til_last_error());
}

static void post_receive(struct til_qp *qp, char *buffer, uint32_t size)
{
	struct til_recv_wr wr = {.sges = &(struct til_sge){buffer, size}, .sge_count = 1};

	cr_assert_eq(til_qp_post_recv(qp, &wr, 1), 1);
}

static void post_text(struct til_qp *qp, const char *text, uint32_t flags, uint32_t ud_qp_num)
{
	struct til_address gid = gid_of(own_ip);
	struct til_send_wr wr = {.opcode = TIL_WR_SEND,
	                         .sges = &(struct til_sge){(char *)text, (uint32_t)strlen(text) + 1},
	                         .sge_count = 1,
	                         .flags = flags,
	                         .ud = {&gid, ud_qp_num, QKEY}};

	cr_assert_eq(til_qp_post_send(qp, &wr, 1), 1, "%s", til_last_error());
}

static enum til_wc_status next_status(const struct process *process)
{
	struct til_wc wc;

	UNTIL(til_cq_poll(process->cq, &wc, 1) == 1, poll_all());
	return wc.status;
}

static void exchange(struct process *a, const char *b_to_a, struct process *b, const char *a_to_b, struct til_qp **kept)
{
	struct til_qp *at_a = make_qp(a, TIL_QP_RC), *at_b = make_qp(b, TIL_QP_RC);
	char text[16] = "";

	post_receive(at_b, text, sizeof(text));
	connect_to(at_a, a_to_b, til_qp_num(at_b));
	connect_to(at_b, b_to_a, til_qp_num(at_a));
	post_text(at_a, "reliable", TIL_SEND_SIGNALED, 0);
	cr_assert_eq(next_status(b), TIL_WC_SUCCESS);
	cr_assert_eq(next_status(a), TIL_WC_SUCCESS, "%s", til_qp_diagnosis(at_a));
	cr_expect_str_eq(text, "reliable");
	*kept = at_a;
}

TestSuite(sharing, .init = start_all, .fini = stop_all);

Test(sharing, every_pair_connects_by_gid_or_by_no_address_and_a_process_to_itself_too)
{
	struct til_qp *qp;

	for (unsigned a = 0; a < PROCESSES; a++) {
		cr_expect_arr_eq(til_engine_address(processes[a].engine)->ip, gid_of(own_ip).ip, 16);
		for (unsigned b = 0; b < PROCESSES; b++) {
			exchange(&processes[a], own_ip, &processes[b], own_ip, &qp);
			exchange(&processes[a], "::", &processes[b], "127.0.0.1", &qp);
		}
	}
}

Test(sharing, each_datagram_finds_its_process_and_one_for_an_empty_slot_holds_up_none)
{
	struct til_qp *sender = make_qp(&processes[1], TIL_QP_UD);
	char texts[PROCESSES][GRH + 8] = {0};

	post_text(sender, "nobody", 0, 0x1000 + 40);
	for (unsigned i = 0; i < PROCESSES; i++) {
		struct til_qp *receiver = make_qp(&processes[i], TIL_QP_UD);

		post_receive(receiver, texts[i], sizeof(texts[i]));
		post_text(sender, (const char *[]){"zero", "one", "two"}[i], 0, til_qp_num(receiver));
	}
	for (unsigned i = 0; i < PROCESSES; i++)
		cr_assert_eq(next_status(&processes[i]), TIL_WC_SUCCESS);
	cr_expect_str_eq(texts[0] + GRH, "zero");
	cr_expect_str_eq(texts[1] + GRH, "one");
	cr_expect_str_eq(texts[2] + GRH, "two");
}

Test(sharing, a_peer_that_cannot_exist_fails_the_first_request_and_not_the_transition)
{
	static const struct {
		const char *ip, *cause;
		uint32_t qp_num;
	} cases[] = {{"::", "peer down", 0x1000 + 40}, {"::", "that number", 0}, {"192.0.2.1", "no route", 0x1000}};

	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		struct til_qp *qp = make_qp(&processes[0], TIL_QP_RC);

		connect_to(qp, cases[i].ip, cases[i].qp_num);
		post_text(qp, "anyone?", 0, 0);
		cr_expect_eq(next_status(&processes[0]), TIL_WC_RETRY_EXC_ERR);
		cr_expect(strstr(til_qp_diagnosis(qp), cases[i].cause), "%s", til_qp_diagnosis(qp));
	}
}

Test(sharing, an_idle_connection_outlives_its_peer_until_it_sends_and_the_slot_serves_a_new_process)
{
	struct til_qp *old, *fresh;

	exchange(&processes[0], own_ip, &processes[1], own_ip, &old);
	stop(&processes[1]);
	UNTIL(*til_qp_diagnosis(old), poll_all());
	cr_expect_eq(til_qp_state(old), TIL_QP_RTS);
	start(&processes[1]);
	cr_expect_eq(til_engine_address(processes[1].engine)->udp_port, TIL_ROCE_UDP_PORT + 1);
	exchange(&processes[0], own_ip, &processes[1], own_ip, &fresh);
	post_text(old, "too late", 0, 0);
	cr_expect_eq(next_status(&processes[0]), TIL_WC_RETRY_EXC_ERR);
	cr_expect(strstr(til_qp_diagnosis(old), "peer down"), "%s", til_qp_diagnosis(old));
}

Test(sharing, a_udp_port_outside_the_slots_is_refused)
{
	struct til_engine *engine;

	cr_expect_eq(try_sharing("5000", &engine), -EINVAL);
	EXPECT_ERROR_HAS("4791 to 4854");
}
