/* Sending and retransmitting the connection manager's messages. */
#include "cm/cm.h"

#define LONGEST_WAIT_NS (256 * NET_MS)
#define SUSPECT_AFTER_NS (20 * NET_MS)

enum {
	FIRST_DYNAMIC_PORT = 0xc000,
	MRA_TIMEOUT_A_MINUTE = 24
};

static struct cm_mad header(enum cm_attribute attribute, uint64_t transaction, uint32_t sender, uint32_t receiver)
{
	struct cm_mad mad;

	memset(&mad, 0, sizeof(mad));
	mad.base_version = MAD_BASE_VERSION;
	mad.management_class = MAD_CLASS_CM;
	mad.class_version = MAD_CLASS_VERSION;
	mad.method = MAD_METHOD_SEND;
	mad.transaction = transaction;
	mad.attribute = htobe16(attribute);
	mad.sender_id = htobe32(sender);
	mad.receiver_id = htobe32(receiver);
	return mad;
}

struct cm_mad cm_message(const struct til_cm_id *id, enum cm_attribute attribute)
{
	return header(attribute, id->transaction, id->local_id, id->remote_id);
}

struct cm_mad cm_reply_to(const struct cm_arrival *arrival, enum cm_attribute attribute)
{
	const struct cm_mad *mad = arrival->mad;

	return header(attribute, mad->transaction, be16toh(mad->attribute) == CM_REQ ? 0 : be32toh(mad->receiver_id),
	              arrival->sender_id);
}

void cm_write_tag(const struct til_stack *stack, struct cm_tag_key *key, struct cm_tag_context *context,
                  uint32_t extensions, uint8_t mtu)
{
	cm_put24(key->magic, CM_TAG_MAGIC);
	key->extensions = (uint8_t)(extensions | (til_stack_reads_virtual_cable(stack) ? CM_TAG_UNBATCHED : 0));
	context->udp_port = htobe16(stack->options.address.udp_port);
	context->mtu = mtu;
}

void cm_write_ip_header(const struct til_cm_id *id, uint16_t source_port, struct cm_ip_header *header)
{
	const struct til_stack *stack = id->stack;
	size_t skipped = stack->ipv4 ? NET_IPV4_OFFSET : 0;

	header->ip_version = stack->ipv4 ? 4 << 4 : 6 << 4;
	header->source_port =
	        htobe16(source_port ? source_port : (uint16_t)(FIRST_DYNAMIC_PORT | id->local_id >> TIL_LCORE_BITS));
	memcpy(header->source + skipped, stack->options.address.ip + skipped, 16 - skipped);
	memcpy(header->destination + skipped, id->attributes.peer.ip + skipped, 16 - skipped);
}

void cm_write_rejection(struct cm_mad *mad, enum cm_subject subject, enum til_cm_reject_reason reason,
                        uint32_t acceptable_mtu)
{
	mad->rej.subject2 = (uint8_t)(subject << 6);
	mad->rej.reason = htobe16(reason);
	if (reason == TIL_CM_REJECT_PATH_MTU) {
		mad->rej.information_length7 = 1 << 1;
		mad->rej.information[0] = (uint8_t)(cm_code_of_mtu(acceptable_mtu) << 4);
	}
}

/* A message that cannot be queued is as good as lost, and is repaired in the same way. */
void cm_send(struct til_cm_id *id, const struct cm_mad *mad)
{
	til_stack_send_mad(id->stack, &id->attributes.peer, id->peer_lcore, id->retry.transmissions++,
	                   (const uint8_t *)mad);
}

void cm_ask_to_wait(struct til_cm_id *id, enum cm_subject subject)
{
	struct cm_mad wait = cm_message(id, CM_MRA);

	wait.mra = (struct cm_mra){(uint8_t)(subject << 6), MRA_TIMEOUT_A_MINUTE << 3};
	cm_send(id, &wait);
}

void cm_send_reply(const struct cm_arrival *arrival, const struct cm_mad *mad)
{
	struct til_stack *stack = arrival->stack;

	til_counter_add(&stack->counters.cm_rejects_sent, be16toh(mad->attribute) == CM_REJ);
	til_stack_send_mad(stack, &arrival->source, arrival->sender_id % TIL_MAX_LCORES, stack->cm->stateless_replies++,
	                   (const uint8_t *)mad);
}

/* The jitter keeps thousands of connections that began together from repeating together. */
static void set_timer(struct til_cm_id *id, uint64_t wait_ns)
{
	wait_ns += til_random(&id->stack->random_state) % (wait_ns / 4 + 1);
	id->retry.wait_ns = til_min(wait_ns, id->retry.limit_ns - id->retry.waited_ns);
	til_timer_set(&id->stack->timers, &id->timer, id->stack->now_ns + id->retry.wait_ns);
}

void cm_start_retries(struct til_cm_id *id, uint64_t first_wait_ns, uint64_t limit_ns)
{
	id->retry.waited_ns = 0;
	id->retry.limit_ns = limit_ns;
	set_timer(id, first_wait_ns);
}

bool cm_wait_again(struct til_cm_id *id)
{
	id->retry.waited_ns += id->retry.wait_ns;
	if (id->retry.waited_ns >= id->retry.limit_ns)
		return false;
	set_timer(id, id->heard_mra && id->state != CM_DREQ_SENT ? LONGEST_WAIT_NS
	                                                         : til_min(2 * id->retry.wait_ns, LONGEST_WAIT_NS));
	return true;
}

void cm_resend(struct til_cm_id *id)
{
	til_counter_add(&id->stack->counters.cm_retries, 1);
	if (id->retry.waited_ns >= SUSPECT_AFTER_NS && id->state != CM_DREQ_SENT && !id->heard_mra)
		net_suspect_all(id->stack, &id->attributes.peer);
	cm_send(id, &id->sent);
}
