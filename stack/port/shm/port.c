/* The `local` profile's back end, which every engine also has for peers on its own host. */
#include "port/backends.h"
#include "port/shm/peers.h"
#include "port/shm/queue.h"

#include <errno.h>

/* The frames are whole Ethernet frames, so that captures decode, but nothing is switched by these addresses. */
static void make_up_mac(const struct til_address *address, uint8_t mac[6])
{
	mac[0] = 0x02; /* Locally administered. */
	mac[1] = (uint8_t)(address->udp_port - TIL_ROCE_UDP_PORT);
	memcpy(mac + 2, address->ip + 12, 4);
}

static bool attach(struct port_queue *queue, unsigned link, struct til_link_options *options)
{
	struct peer *peer = &((struct shm_port *)queue->port)->peers[link];

	/* In this order: peers_service() frees a link that it finds gone and then finds without holders. */
	peer->holders |= link_bit(queue->lcore);
	if (peer->state != PEER_UP) {
		peer->holders &= ~link_bit(queue->lcore);
		return false;
	}
	options->peer = peer->handshake.address;
	make_up_mac(&options->peer, options->peer_mac);
	shm_queue_attach((struct shm_queue *)queue, link, peer->link.views[queue->lcore]);
	return true;
}

static void detach(struct port_queue *queue, unsigned link, char why[TIL_ERROR_MAX])
{
	struct peer *peer = &((struct shm_port *)queue->port)->peers[link];
	char address[TIL_ADDRESS_TEXT_MAX];

	snprintf(why, TIL_ERROR_MAX, "peer down: %s (pid %d, %s) has exited or closed its local link",
	         peer->handshake.name, peer->handshake.pid, til_address_format(&peer->handshake.address, address));
	shm_queue_detach((struct shm_queue *)queue, link);
	peer->holders &= ~link_bit(queue->lcore);
}

static const struct til_address *peer_address(const struct port *port, unsigned link)
{
	return &((const struct shm_port *)port)->peers[link].handshake.address;
}

static void close_port(struct port *port)
{
	peers_close((struct shm_port *)port);
	port_free(port);
}

static const struct port_ops shm_ops = {
        .receive = shm_queue_receive,
        .claim = shm_queue_claim,
        .send = shm_queue_send,
        .attach = attach,
        .detach = detach,
        .has_frames = shm_queue_has_frames,
        .bypasses_cache = shm_queue_bypasses_cache,
        .connect = peers_connect,
        .request_link = requests_add,
        .take_refusal = requests_take_refusal,
        .peer = peer_address,
        .service = peers_service,
        .close = close_port,
};

int shm_port_open(const struct port_config *config, struct port_list *list)
{
	/* Beside a network port, the setting `mtu` is about the network. */
	uint64_t mtu = list->count ? 0 : (uint64_t)til_settings_number(config->settings, "mtu");
	struct port *port = port_create(config, list, &shm_ops, sizeof(struct shm_port), sizeof(struct shm_queue));

	if (!port)
		return -ENOMEM;
	strcpy(port->name, "local");
	port->can = (struct port_capabilities){
	        .mtu = mtu ? (uint32_t)til_min(mtu, PORT_MAX_MTU) : PORT_MAX_MTU,
	        .ring_depth = SHM_SLOTS,
	        .rx_burst = PORT_BURST,
	        .tx_burst = PORT_BURST,
	        .lossless = true,
	        .wakes = true,
	        .keeps_buffers = true,
	        .shares_buffers = true,
	};
	make_up_mac(&config->endpoint->address, port->link_options.mac);
	for (unsigned lcore = 0; lcore < config->lcores; lcore++)
		((struct shm_queue *)port->queues[lcore])->doorbell = &config->doorbells[lcore];
	return peers_open((struct shm_port *)port);
}
