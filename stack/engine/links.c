/* How news of links gets from other threads to an lcore, and from there to its stack. */
#include "engine/state.h"

enum {
	DRAINING_BURSTS = 4 * TIL_MAX_LCORES * SHM_SLOTS / SHM_BURST
};

void lcore_alert(struct til_lcore *lcore)
{
	lcore->attention = true;
	til_lcore_wake(lcore);
}

void engine_announce_link(struct til_engine *engine, unsigned link)
{
	for (unsigned index = 0; index < engine->lcore_count; index++) {
		engine->lcores[index]->changed_links |= link_bit(link);
		lcore_alert(engine->lcores[index]);
	}
}

static void tell_stack(struct til_lcore *lcore, unsigned link, const struct til_link_options *options)
{
	if (til_stack_link_up(lcore->stack, link, options))
		til_log(TIL_LOG_ERROR, "%s", til_last_error());
}

static void update_wire(struct til_lcore *lcore, unsigned link)
{
	struct wire *wire = &lcore->engine->wires[link];
	char why[TIL_ERROR_MAX];

	if (wire->up == !!(lcore->wires_up & link_bit(link)))
		return;
	lcore->wires_up ^= link_bit(link);
	if (lcore->wires_up & link_bit(link)) {
		struct til_link_options options = wire->link;

		options.reads_in_place = wire->gathers ? zero_copy_reads_in_place : NULL;
		options.context = lcore;
		tell_stack(lcore, link, &options);
		return;
	}
	wire_queue_discard(lcore->wires[link]);
	snprintf(why, sizeof(why), "link %s is down", wire->name);
	til_stack_link_down(lcore->stack, link, why);
}

static void make_up_mac(const struct til_address *address, uint8_t mac[6])
{
	mac[0] = 0x02; /* Locally administered. */
	mac[1] = (uint8_t)(address->udp_port - TIL_ROCE_UDP_PORT);
	memcpy(mac + 2, address->ip + 12, 4);
}

static void attach(struct til_lcore *lcore, unsigned link, const struct peer *peer)
{
	uint32_t mtu = (uint32_t)til_settings_number(lcore->engine->settings, "mtu");
	struct til_link_options options = {
	        .size = sizeof(options),
	        .mtu = mtu && !lcore->wire_count ? RTE_MIN(mtu, (uint32_t)FULL_LINK_MTU) : FULL_LINK_MTU,
	        .point_to_point = true,
	        .peer = peer->greeting.address,
	};

	make_up_mac(&lcore->engine->site.address, options.mac);
	make_up_mac(&options.peer, options.peer_mac);
	shm_queue_attach(&lcore->local, link, peer->link.lanes[lcore->index]);
	lcore->callers += lcore->local.lanes[link]->was_accepted;
	tell_stack(lcore, link, &options);
}

/* What the peer sent before it went still counts, such as its last acknowledgement. */
static void detach(struct til_lcore *lcore, unsigned link, const struct peer *peer)
{
	char why[TIL_ERROR_MAX], address[TIL_ADDRESS_TEXT_MAX];

	for (unsigned left = DRAINING_BURSTS; left && shm_queue_prefer(&lcore->local, link); left--)
		lcore_receive_local(lcore);
	lcore->callers -= lcore->local.lanes[link]->was_accepted;
	shm_queue_detach(&lcore->local, link);
	snprintf(why, sizeof(why), "peer down: %s (pid %d, %s) has exited or closed its local link",
	         peer->greeting.name, peer->greeting.pid, til_address_format(&peer->greeting.address, address));
	til_stack_link_down(lcore->stack, link, why);
}

static void update_peer(struct til_lcore *lcore, unsigned link, enum peer_state wanted)
{
	struct peer *peer = &lcore->engine->peers.by_link[link];
	bool attached = lcore->local.attached & link_bit(link);

	if (peer->state != wanted || !(peer->holders & link_bit(lcore->index)))
		return;
	if (wanted == PEER_UP && !attached)
		attach(lcore, link, peer);
	if (wanted == PEER_GONE && attached)
		detach(lcore, link, peer);
	if (wanted == PEER_GONE)
		peer->holders &= ~link_bit(lcore->index);
}

bool lcore_attend(struct til_lcore *lcore)
{
	if (lcore->orphaned)
		return false;
	lcore->attention = false;

	uint64_t changed = atomic_exchange(&lcore->changed_links, 0);

	/* Departures first: a newcomer may have the address of a peer that has gone. */
	for (unsigned link = lcore->wire_count; link < TIL_MAX_LINKS; link++)
		if (changed & link_bit(link))
			update_peer(lcore, link, PEER_GONE);
	for (unsigned link = lcore->wire_count; link < TIL_MAX_LINKS; link++)
		if (changed & link_bit(link))
			update_peer(lcore, link, PEER_UP);
	for (unsigned link = 0; link < lcore->wire_count; link++)
		update_wire(lcore, link);
	neighbours_deliver(lcore);
	return true;
}
