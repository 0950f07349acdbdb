/* What programs expect of librdmacm, and Debian's own do not show. It is an ordinary program, linked to the system's.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))
#define FAILS_WITH(call, error) CHECK((call) == -1 && errno == (error))

enum {
	PATIENCE_MS = 60000,
	REJECTED_NO_LISTENER = 8,
	REJECTED_BY_PROGRAM = 28,
	GRH_SIZE = 40,
};

static const char *host;

static _Noreturn void fail(const char *condition, int line)
{
	printf("line %d: %s does not hold (%s)\n", line, condition, strerror(errno));
	exit(1);
}

static bool is_readable(const struct rdma_event_channel *channel, int timeout_ms)
{
	return poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

/* The caller acknowledges it. */
static struct rdma_cm_event *take(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	CHECK(is_readable(channel, PATIENCE_MS) && !rdma_get_cm_event(channel, &event));
	if (event->event != type)
		printf("%s came, with status %d, and not %s\n", rdma_event_str(event->event), event->status,
		       rdma_event_str(type));
	CHECK(event->event == type);
	return event;
}

static int status_of_next(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = take(channel, type);
	int status = event->status;

	rdma_ack_cm_event(event);
	return status;
}

static struct sockaddr *address(const char *ip, __be16 port)
{
	static struct sockaddr_in latest;

	latest = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = port};
	CHECK(inet_pton(AF_INET, ip, &latest.sin_addr) == 1);
	return (struct sockaddr *)&latest;
}

static struct rdma_cm_id *new_id(enum rdma_port_space port_space)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	CHECK(channel && !rdma_create_id(channel, &id, NULL, port_space));
	return id;
}

static struct rdma_cm_id *listen_at(enum rdma_port_space port_space, const char *ip, __be16 port)
{
	struct rdma_cm_id *id = new_id(port_space);

	CHECK(!rdma_bind_addr(id, address(ip, port)) && !rdma_listen(id, 0));
	return id;
}

static void make_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attributes = {.qp_type = id->qp_type, .cap = {4, 4, 1, 1, 16}, .sq_sig_all = 1};

	CHECK(!rdma_create_qp(id, NULL, &attributes));
}

static struct rdma_cm_id *request(enum rdma_port_space port_space, __be16 port, struct rdma_conn_param *parameters)
{
	struct rdma_cm_id *id = new_id(port_space);

	CHECK(!rdma_resolve_addr(id, NULL, address(host, port), 1000));
	status_of_next(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, 1000));
	status_of_next(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	make_qp(id);
	CHECK(!rdma_connect(id, parameters));
	return id;
}

static struct rdma_cm_id *next_request(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event = take(channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *id = event->id;

	rdma_ack_cm_event(event);
	return id;
}

static void ports(void)
{
	struct rdma_cm_id *first = listen_at(RDMA_PS_TCP, "0.0.0.0", 0), *second = new_id(RDMA_PS_TCP), *unsupported;
	__be16 port = rdma_get_src_port(first);

	CHECK(port && !first->verbs);
	FAILS_WITH(rdma_bind_addr(second, address(host, port)), EADDRINUSE);
	FAILS_WITH(rdma_bind_addr(second, address("203.0.113.9", 0)), ENODEV);
	listen_at(RDMA_PS_UDP, host, port);
	rdma_destroy_id(first);
	CHECK(!rdma_bind_addr(second, address(host, port)) && second->verbs && second->pd && second->port_num == 1);
	CHECK(status_of_next(request(RDMA_PS_TCP, port, NULL)->channel, RDMA_CM_EVENT_REJECTED) ==
	      REJECTED_NO_LISTENER);
	FAILS_WITH(rdma_join_multicast(second, address("230.0.0.1", 0), NULL), EOPNOTSUPP);
	FAILS_WITH(rdma_create_id(NULL, &unsupported, NULL, RDMA_PS_IB), EOPNOTSUPP);
	CHECK(!rdma_resolve_addr(second, NULL, address("203.0.113.9", port), 1000));
	CHECK(status_of_next(second->channel, RDMA_CM_EVENT_ADDR_ERROR) == -ENETUNREACH);
}

static void descriptors(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_event_channel *first = id->channel, *second = rdma_create_event_channel();
	struct rdma_cm_event *event;

	CHECK(!fcntl(first->fd, F_SETFL, O_NONBLOCK) && !is_readable(first, 0));
	FAILS_WITH(rdma_get_cm_event(first, &event), EAGAIN);
	CHECK(!rdma_resolve_addr(id, NULL, address(host, htons(1)), 1000) && is_readable(first, PATIENCE_MS));
	CHECK(!rdma_migrate_id(id, second) && !is_readable(first, 0));
	status_of_next(second, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!is_readable(second, 0) && !rdma_resolve_route(id, 1000) && is_readable(second, PATIENCE_MS));
	rdma_destroy_id(id);
	CHECK(!is_readable(second, 0));
}

static void parameters(void)
{
	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, host, 0);
	struct rdma_conn_param asked = {"ask", 4, 255, 3, .retry_count = 15, .rnr_retry_count = 2};
	struct rdma_cm_id *client = request(RDMA_PS_TCP, rdma_get_src_port(listener), &asked);
	struct rdma_cm_event *event = take(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	const struct rdma_conn_param *seen = &event->param.conn;
	struct rdma_cm_id *server = event->id;

	CHECK(event->listen_id == listener && seen->private_data_len == 56 && !strcmp(seen->private_data, "ask"));
	CHECK(seen->responder_resources == 3 && seen->initiator_depth == 16 && seen->qp_num == client->qp->qp_num);
	CHECK(seen->retry_count == 7 && seen->rnr_retry_count == 2);
	CHECK(rdma_get_dst_port(server) == rdma_get_src_port(client));
	rdma_ack_cm_event(event);
	make_qp(server);
	CHECK(!rdma_accept(server, &(struct rdma_conn_param){"yes", 4}));
	event = take(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!strcmp(event->param.conn.private_data, "yes") && client->qp->state == IBV_QPS_RTS);
	rdma_ack_cm_event(event);
	status_of_next(listener->channel, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!rdma_disconnect(client));
	status_of_next(listener->channel, RDMA_CM_EVENT_DISCONNECTED);
	status_of_next(client->channel, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(!rdma_disconnect(server));
}

static void refusals(void)
{
	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, host, 0);
	struct rdma_cm_id *client = request(RDMA_PS_TCP, rdma_get_src_port(listener), NULL);
	struct rdma_event_channel *channel = rdma_create_event_channel();

	CHECK(is_readable(listener->channel, PATIENCE_MS) && !rdma_migrate_id(listener, channel));
	CHECK(!rdma_reject(next_request(channel), "busy", 5));

	struct rdma_cm_event *event = take(client->channel, RDMA_CM_EVENT_REJECTED);

	CHECK(event->status == REJECTED_BY_PROGRAM && !strcmp(event->param.conn.private_data, "busy"));
	rdma_ack_cm_event(event);
	client = request(RDMA_PS_TCP, rdma_get_src_port(listener), NULL);
	CHECK(is_readable(channel, PATIENCE_MS));
	rdma_destroy_id(listener);
	CHECK(!is_readable(channel, 0));
	status_of_next(client->channel, RDMA_CM_EVENT_REJECTED);
}

static void datagrams(void)
{
	static char received[GRH_SIZE + 16];
	struct rdma_cm_id *listener = listen_at(RDMA_PS_UDP, host, 0);
	struct rdma_cm_id *client = request(RDMA_PS_UDP, rdma_get_src_port(listener), NULL);
	struct rdma_cm_id *server = next_request(listener->channel);
	struct ibv_wc wc;

	make_qp(server);
	CHECK(!rdma_post_recv(server, NULL, received, sizeof(received),
	                      rdma_reg_msgs(server, received, sizeof(received))));
	CHECK(!rdma_accept(server, NULL));

	struct rdma_ud_param *found = &take(client->channel, RDMA_CM_EVENT_ESTABLISHED)->param.ud;
	struct ibv_ah *ah = ibv_create_ah(client->pd, &found->ah_attr);

	CHECK(ah && found->qp_num == server->qp->qp_num && found->qkey == RDMA_UDP_QKEY);
	CHECK(!rdma_post_ud_send(client, NULL, "datagram", 9, NULL, IBV_SEND_INLINE, ah, found->qp_num));
	CHECK(rdma_get_recv_comp(server, &wc) == 1 && !wc.status && !strcmp(received + GRH_SIZE, "datagram"));
}

/* Accept one connection on port 7000, and leave it open until killed, or asked by SIGUSR1 to exit. */
static void hold(void)
{
	sigset_t request_to_exit;

	sigemptyset(&request_to_exit);
	sigaddset(&request_to_exit, SIGUSR1);
	sigprocmask(SIG_BLOCK, &request_to_exit, NULL);

	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, "0.0.0.0", htons(7000));
	struct rdma_cm_id *server = next_request(listener->channel);

	make_qp(server);
	CHECK(!rdma_accept(server, NULL));
	status_of_next(listener->channel, RDMA_CM_EVENT_ESTABLISHED);
	puts("established");
	sigwait(&request_to_exit, &(int){0});
}

/* As on hardware, the event leaves the queue pair as it is, and a send then exhausts its retries. */
static void outlive(void)
{
	struct rdma_cm_id *client = request(RDMA_PS_TCP, htons(7000), NULL);
	struct ibv_qp_attr attributes;
	struct ibv_wc wc;

	status_of_next(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	status_of_next(client->channel, RDMA_CM_EVENT_DISCONNECTED);
	puts("disconnected");
	CHECK(!ibv_query_qp(client->qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
	CHECK(attributes.qp_state == IBV_QPS_RTS && !rdma_post_send(client, NULL, "", 1, NULL, IBV_SEND_INLINE));
	CHECK(rdma_get_send_comp(client, &wc) == 1 && wc.status == IBV_WC_RETRY_EXC_ERR);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {{"ports", ports},       {"descriptors", descriptors}, {"parameters", parameters},
	                 {"refusals", refusals}, {"datagrams", datagrams},     {"hold", hold},
	                 {"outlive", outlive}};

	setvbuf(stdout, NULL, _IOLBF, 0);
	for (size_t i = 0; argc == 3 && i < sizeof(scenarios) / sizeof(*scenarios); i++) {
		if (strcmp(argv[1], scenarios[i].name) != 0)
			continue;
		host = argv[2];
		scenarios[i].run();
		printf("ok %s\n", argv[1]);
		return 0;
	}
	fprintf(stderr, "usage: %s SCENARIO ADDRESS\n", argv[0]);
	return 2;
}
