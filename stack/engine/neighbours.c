#include "engine/guest.h"
#include "engine/netlink.h"
#include "engine/state.h"
#include "net/ip.h"

#include <tillite/neighbour.h>

enum {
	PATIENCE_NS = 1000000000,
	DISCARD_PORT = 9
};

void neighbours_ask(void *context, unsigned link, const uint8_t ip[16])
{
	struct til_lcore *lcore = context;
	struct neighbours *neighbours = &lcore->engine->neighbours;
	struct neighbour_question *place = NULL;

	pthread_mutex_lock(&neighbours->lock);
	for (unsigned i = 0; i < NEIGHBOUR_QUESTIONS; i++) {
		struct neighbour_question *question = &neighbours->questions[i];

		if (question->state == QUESTION_FREE) {
			place = question;
		} else if (question->lcore == lcore->index && question->link == link && !memcmp(question->ip, ip, 16)) {
			place = NULL;
			break;
		}
	}
	if (place) {
		*place = (struct neighbour_question){
		        .state = QUESTION_ASKED, .lcore = lcore->index, .link = (uint16_t)link};
		memcpy(place->ip, ip, sizeof(place->ip));
	}
	pthread_mutex_unlock(&neighbours->lock);
	if (place)
		control_nudge(lcore->engine);
}

/* An empty datagram makes the kernel resolve a new neighbour or confirm a stale one, and needs no privilege. */
static void prompt_kernel(const struct til_interface *interface, const uint8_t ip[16])
{
	union socket_address address;
	socklen_t length = ip_socket_address(ip, DISCARD_PORT, &address);
	int fd = guest_socket(address.any.sa_family, SOCK_DGRAM, 0);

	setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, interface->name, (socklen_t)strlen(interface->name));
	sendto(fd, "", 0, 0, &address.any, length);
	guest_close(&fd);
}

static void find_next_hop(const struct til_engine *engine, struct neighbour_question *question)
{
	const struct site *site = &engine->site;
	struct til_address peer = {0};
	struct til_route route;

	memcpy(peer.ip, question->ip, sizeof(peer.ip));
	if (site->gateway_given && !ip_in_subnet(peer.ip, site->address.ip, site->prefix_length))
		memcpy(route.next_hop.ip, site->gateway, sizeof(site->gateway));
	else
		til_host_route(&peer, engine->wires[question->link].interface->name, &route);
	memcpy(question->next_hop, route.next_hop.ip, sizeof(question->next_hop));
}

static void look_up(const struct til_engine *engine, struct neighbour_question *question)
{
	const struct til_interface *interface = engine->wires[question->link].interface;

	if (question->state == QUESTION_ASKED) {
		find_next_hop(engine, question);
		prompt_kernel(interface, question->next_hop);
		question->give_up_ns = til_clock_ns() + PATIENCE_NS;
	}
	if (netlink_neighbour(interface->index, question->next_hop, question->mac))
		question->state = QUESTION_ANSWERED;
	else
		question->state = til_clock_ns() < question->give_up_ns ? QUESTION_PENDING : QUESTION_FREE;
}

bool neighbours_look_up(struct til_engine *engine)
{
	struct neighbours *neighbours = &engine->neighbours;
	bool pending = false;

	pthread_mutex_lock(&neighbours->lock);
	for (unsigned i = 0; i < NEIGHBOUR_QUESTIONS; i++) {
		struct neighbour_question question = neighbours->questions[i];

		if (question.state != QUESTION_ASKED && question.state != QUESTION_PENDING)
			continue;
		pthread_mutex_unlock(&neighbours->lock);
		look_up(engine, &question);
		pthread_mutex_lock(&neighbours->lock);
		neighbours->questions[i] = question;
		pending |= question.state == QUESTION_PENDING;
		if (question.state == QUESTION_ANSWERED) {
			pthread_mutex_unlock(&neighbours->lock);
			lcore_alert(engine->lcores[question.lcore]);
			pthread_mutex_lock(&neighbours->lock);
		}
	}
	pthread_mutex_unlock(&neighbours->lock);
	return pending;
}

void neighbours_deliver(struct til_lcore *lcore)
{
	struct neighbours *neighbours = &lcore->engine->neighbours;

	pthread_mutex_lock(&neighbours->lock);
	for (unsigned i = 0; i < NEIGHBOUR_QUESTIONS; i++) {
		struct neighbour_question question = neighbours->questions[i];

		if (question.state != QUESTION_ANSWERED || question.lcore != lcore->index)
			continue;
		neighbours->questions[i].state = QUESTION_FREE;
		pthread_mutex_unlock(&neighbours->lock);
		til_stack_set_neighbour(lcore->stack, question.link, question.ip, question.mac);
		pthread_mutex_lock(&neighbours->lock);
	}
	pthread_mutex_unlock(&neighbours->lock);
}
