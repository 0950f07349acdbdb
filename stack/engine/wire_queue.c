/* Sending on a wire. */
#include "engine/wire.h"

#include <errno.h>

enum {
	FRAME_AT = RTE_PKTMBUF_HEADROOM + RTE_CACHE_LINE_MIN_SIZE - TIL_RAW_ALIGNED_AT,
	SHORTEST_FRAME = RTE_ETHER_MIN_LEN - RTE_ETHER_CRC_LEN,
};

static void forget_first(struct wire_queue *queue, unsigned n)
{
	queue->unsent -= n;
	queue->held -= n;
	memmove(queue->tx, queue->tx + n, queue->held * sizeof(*queue->tx));
}

static unsigned send_through_socket(struct wire_queue *queue)
{
	unsigned room = packet_socket_room(&queue->socket, queue->unsent);

	errno = 0;

	unsigned sent = rte_eth_tx_burst(queue->port, queue->tx_index, queue->tx, (uint16_t)room);

	queue->refused += sent ? packet_socket_sent(&queue->socket, sent, errno) : packet_socket_flush(&queue->socket);
	return sent;
}

static unsigned send_to_port(struct wire_queue *queue)
{
	if (queue->tx_lock && !rte_spinlock_trylock(queue->tx_lock))
		return 0;

	unsigned sent = rte_eth_tx_burst(queue->port, queue->tx_index, queue->tx, (uint16_t)queue->unsent);

	if (queue->tx_lock)
		rte_spinlock_unlock(queue->tx_lock);
	return sent;
}

bool wire_queue_flush(struct wire_queue *queue)
{
	forget_first(queue, queue->socket.rings ? send_through_socket(queue) : send_to_port(queue));
	return queue->unsent || queue->socket.head != queue->socket.tail;
}

unsigned wire_queue_claim(struct wire_queue *queue, struct til_frame *frames, unsigned n)
{
	if (queue->unsent)
		return 0;
	if (queue->held < n && rte_pktmbuf_alloc_bulk(queue->pool, queue->tx + queue->held, n - queue->held) == 0)
		queue->held = n;
	n = RTE_MIN(n, queue->held);
	for (unsigned i = 0; i < n; i++)
		frames[i] = (struct til_frame){.data = (uint8_t *)queue->tx[i]->buf_addr + FRAME_AT};
	return n;
}

bool wire_queue_send(struct wire_queue *queue, const struct til_frame *frames, unsigned n)
{
	for (unsigned i = 0; i < n; i++) {
		struct rte_mbuf *mbuf = queue->tx[i];

		mbuf->data_off = FRAME_AT;
		if (frames[i].external_length) {
			zero_copy_chain(queue->zero_copy, queue->index, mbuf, &frames[i]);
			continue;
		}
		if (frames[i].length < SHORTEST_FRAME)
			memset(frames[i].data + frames[i].length, 0, SHORTEST_FRAME - frames[i].length);
		mbuf->pkt_len = mbuf->data_len = RTE_MAX(frames[i].length, (uint16_t)SHORTEST_FRAME);
	}
	queue->unsent += n;
	return wire_queue_flush(queue);
}

void wire_queue_discard(struct wire_queue *queue)
{
	queue->refused += queue->unsent;
	rte_pktmbuf_free_bulk(queue->tx, queue->unsent);
	forget_first(queue, queue->unsent);
}
