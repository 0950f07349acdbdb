/* verbs-scenarios NAME: what Debian's programs do not check. Run it under `tillite verbs`. */
#include "end.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>

static struct end a, b;

static void connect_both(bool with_srq)
{
	a = end_open(false);
	b = end_open(with_srq);
	end_connect(&a, &b.own);
	end_connect(&b, &a.own);
}

static bool is_readable(int fd, int timeout_ms)
{
	return poll(&(struct pollfd){fd, POLLIN}, 1, timeout_ms) == 1;
}

static void send_to_b(unsigned flags)
{
	end_post_receive(&b);
	end_post(&a, IBV_WR_SEND, 8, IBV_SEND_SIGNALED | flags);
	end_await(&a, IBV_WC_SUCCESS);
}

static void notify_through_channels(void)
{
	struct ibv_cq *cq;
	void *context;

	connect_both(false);
	check(!ibv_req_notify_cq(b.cq, 1));
	send_to_b(0);
	check(!is_readable(b.channel->fd, 0));
	send_to_b(IBV_SEND_SOLICITED);
	check(is_readable(b.channel->fd, 0) && !ibv_get_cq_event(b.channel, &cq, &context) && cq == b.cq);
	ibv_ack_cq_events(cq, 1);
	send_to_b(IBV_SEND_SOLICITED);
	check(!is_readable(b.channel->fd, 0));

	/* Nobody polls, so the progress thread must do all of it. */
	check(!ibv_req_notify_cq(a.cq, 0));
	end_post(&a, IBV_WR_RDMA_READ, MEMORY_SIZE, IBV_SEND_SIGNALED);
	check(is_readable(a.channel->fd, -1));

	/* An event that nobody took goes with its queue. */
	check(ibv_destroy_cq(a.cq) == EBUSY && ibv_destroy_comp_channel(a.channel) == EBUSY);
	check(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(a.cq) && !is_readable(a.channel->fd, 0));
	check(!fcntl(a.channel->fd, F_SETFL, O_NONBLOCK) && ibv_get_cq_event(a.channel, &cq, &context) &&
	      errno == EAGAIN);
}

static void expect_event(struct end *end, enum ibv_event_type type, const void *object)
{
	struct ibv_async_event event;

	check(is_readable(end->context->async_fd, -1) && !ibv_get_async_event(end->context, &event));
	check(event.event_type == type && (void *)event.element.qp == object);
	ibv_ack_async_event(&event);
}

static void raise_async_events(void)
{
	connect_both(true);
	check(!ibv_modify_srq(b.srq, &(struct ibv_srq_attr){.srq_limit = 1}, IBV_SRQ_LIMIT));
	send_to_b(0);
	expect_event(&b, IBV_EVENT_SRQ_LIMIT_REACHED, b.srq);
	a.peer.rkey++;
	end_post(&a, IBV_WR_RDMA_WRITE, 8, 0);
	end_await(&a, IBV_WC_REM_ACCESS_ERR);
	expect_event(&b, IBV_EVENT_QP_ACCESS_ERR, b.qp);
	expect_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED, b.qp);
	check(!is_readable(a.context->async_fd, 0) && !is_readable(b.context->async_fd, 0));
	check(!ibv_destroy_qp(b.qp) && !ibv_destroy_srq(b.srq));

	connect_both(false);
	check(!ibv_resize_cq(a.cq, 1));
	end_post(&a, IBV_WR_RDMA_WRITE, 8, IBV_SEND_SIGNALED);
	end_post(&a, IBV_WR_RDMA_WRITE, 8, IBV_SEND_SIGNALED);
	expect_event(&a, IBV_EVENT_CQ_ERR, a.cq);
	expect_event(&a, IBV_EVENT_QP_FATAL, a.qp);
	check(ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0}) < 0);
}

static void refuse_what_is_not_offered(void)
{
	struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_SQD};
	char *read_only = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	connect_both(false);
	check(!ibv_create_qp(a.pd, &(struct ibv_qp_init_attr){NULL, a.cq, a.cq, .qp_type = IBV_QPT_UC}) &&
	      errno == EOPNOTSUPP);
	check(!ibv_alloc_mw(a.pd, IBV_MW_TYPE_1) && errno == EOPNOTSUPP);
	check(!ibv_reg_mr(a.pd, a.memory, 8, IBV_ACCESS_ON_DEMAND) && errno == EOPNOTSUPP);
	check(!ibv_reg_mr_iova(a.pd, a.memory, 8, 0, 0) && errno == EOPNOTSUPP);
	check(!ibv_reg_dmabuf_mr(a.pd, 0, 8, 0, -1, 0) && errno == EOPNOTSUPP);
	check(ibv_attach_mcast(a.qp, &a.own.gid, 0) == EOPNOTSUPP &&
	      ibv_query_ece(a.qp, &(struct ibv_ece){0}) == EOPNOTSUPP);
	check(ibv_modify_qp(a.qp, &attributes, IBV_QP_STATE) == EOPNOTSUPP);
	attributes.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(a.qp, &attributes, IBV_QP_STATE) == EINVAL && ibv_dealloc_pd(a.pd) == EBUSY);

	send_to_b(0); /* Making the link maps a page, which must not fill the hole that is unmapped next. */
	check(!ibv_dereg_mr(ibv_reg_mr(a.pd, read_only, 4096, IBV_ACCESS_REMOTE_READ)) && !munmap(read_only, 4096));
	check(!ibv_reg_mr(a.pd, read_only, 4096, 0) && errno == EFAULT);
	a.mr->lkey = 0;
	end_post(&a, IBV_WR_RDMA_WRITE, 8, 0);
	end_await(&a, IBV_WC_LOC_PROT_ERR);
}

static void post_bad_batch(void)
{
	struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};

	a = end_open(false);
	b = end_open(false);
	check(a.qp = ibv_create_qp_ex(
	              a.context,
	              &(struct ibv_qp_init_attr_ex){.send_cq = a.cq,
	                                            .recv_cq = a.cq,
	                                            .cap = {2, 2, 1, 1},
	                                            .qp_type = IBV_QPT_RC,
	                                            .pd = a.pd,
	                                            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	                                            .send_ops_flags = IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD}));
	check(!ibv_modify_qp(a.qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a.own.qp_num = a.qp->qp_num;
	end_connect(&a, &b.own);
	end_connect(&b, &a.own);

	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(a.qp);

	ibv_wr_start(ex);
	ex->wr_flags = IBV_SEND_SIGNALED;
	for (uint32_t length = 8; length >= 7; length--) {
		ibv_wr_atomic_fetch_add(ex, b.own.rkey, b.own.address, 1);
		ibv_wr_set_sge(ex, a.mr->lkey, a.own.address, length);
	}
	check(ibv_wr_complete(ex) == EINVAL);
	end_await(&a, IBV_WC_WR_FLUSH_ERR);
	check(b.memory[0] == 0);
}

static struct end open_datagram_end(void)
{
	struct end end = end_open(false);

	check(end.qp = ibv_create_qp(end.pd,
	                             &(struct ibv_qp_init_attr){NULL, end.cq, end.cq, NULL, {1, 1, 1, 1}, IBV_QPT_UD}));
	check(!ibv_modify_qp(end.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .qkey = 1, .port_num = 1},
	                     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	check(!ibv_modify_qp(end.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTR}, IBV_QP_STATE));
	check(!ibv_modify_qp(end.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return end;
}

/* The first datagram to a process completes while its link is still being made. */
static void send_datagram_and_exit(void)
{
	b = open_datagram_end();
	end_post_receive(&b);
	if (fork()) {
		end_await(&b, IBV_WC_SUCCESS);
		return;
	}
	a = open_datagram_end();

	struct ibv_ah *ah =
	        ibv_create_ah(a.pd, &(struct ibv_ah_attr){.grh.dgid = b.own.gid, .is_global = 1, .port_num = 1});
	struct ibv_send_wr send = {.opcode = IBV_WR_SEND,
	                           .send_flags = IBV_SEND_SIGNALED,
	                           .wr.ud = {ah, b.qp->qp_num, 1}},
	                   *bad;

	check(!ibv_post_send(a.qp, &send, &bad));
	end_await(&a, IBV_WC_SUCCESS);
}

static void *poll_for_ever(void *unused)
{
	for (;; pthread_testcancel()) {
		check(!ibv_req_notify_cq(a.cq, 0));
		end_post(&a, IBV_WR_RDMA_WRITE, 8, IBV_SEND_SIGNALED);
		end_await(&a, IBV_WC_SUCCESS);
	}
	return unused;
}

static void ignore(int signal_number)
{
	(void)signal_number;
}

/* rping cancels its threads, and qperf ends a test with an alarm. */
static void cancel_and_interrupt(void)
{
	struct ibv_cq *cq;
	void *context;
	pthread_t thread;

	connect_both(false);
	for (int i = 0; i < 10; i++)
		check(!pthread_create(&thread, NULL, poll_for_ever, NULL) && !pthread_cancel(thread) &&
		      !pthread_join(thread, NULL));
	send_to_b(0);
	check(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
	check(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
	check(ibv_get_cq_event(b.channel, &cq, &context) && errno == EINTR);
}

/* Traffic to inspect, until the process is killed. */
static void write_for_ever(void)
{
	connect_both(false);
	for (puts("writing"), fflush(stdout);; usleep(2000)) {
		end_post(&a, IBV_WR_RDMA_WRITE, 100, IBV_SEND_SIGNALED);
		end_await(&a, IBV_WC_SUCCESS);
	}
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {
	        {"channels", notify_through_channels},
	        {"async-events", raise_async_events},
	        {"refusals", refuse_what_is_not_offered},
	        {"cancellation", cancel_and_interrupt},
	        {"busy-targets", serve_busy_targets},
	        {"traded-writes", trade_writes},
	        {"bad-batch", post_bad_batch},
	        {"last-datagram", send_datagram_and_exit},
	        {"dead-peer", outlive_peer},
	        {"for-ever", write_for_ever},
	};

	for (size_t i = 0; argc == 2 && i < sizeof(scenarios) / sizeof(scenarios[0]); i++) {
		if (!strcmp(argv[1], scenarios[i].name)) {
			scenarios[i].run();
			return 0;
		}
	}
	return 2;
}
