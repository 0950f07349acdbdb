/* The flow rules that the driver installs, and the queue that they choose for a frame. */
#include "device.h"
#include "fields.h"

#include <errno.h>
#include <linux/if_ether.h>
#include <netinet/in.h>
#include <stdlib.h>

enum {
	MATCH_BYTES = 512
};

struct flow_domain {
	struct device *device;
	bool receives;
};

struct flow_table {
	struct flow_domain domain;
	uint32_t level;
};

struct flow_matcher {
	struct flow_table table;
	uint16_t priority;
	uint8_t mask[MATCH_BYTES];
};

/* With neither member set, the frame is dropped. */
struct flow_action {
	uint32_t tir;
	uint32_t next_level;
};

struct rule {
	struct object object;
	struct flow_matcher matcher;
	uint8_t value[MATCH_BYTES];
	struct flow_action action;
};

static void *duplicate(const void *value, size_t size)
{
	void *copy = malloc(size);

	return copy ? memcpy(copy, value, size) : NULL;
}

struct flow_domain *create_domain(struct ibv_context *context, enum mlx5dv_dr_domain_type type)
{
	struct flow_domain domain = {device_of(context), type == MLX5DV_DR_DOMAIN_TYPE_NIC_RX};

	return duplicate(&domain, sizeof(domain));
}

struct flow_table *create_table(const struct flow_domain *domain, uint32_t level)
{
	return duplicate(&(struct flow_table){*domain, level}, sizeof(struct flow_table));
}

static void copy_match(uint8_t to[MATCH_BYTES], const struct mlx5dv_flow_match_parameters *from)
{
	memcpy(to, from->match_buf, from->match_sz < MATCH_BYTES ? from->match_sz : MATCH_BYTES);
}

struct flow_matcher *create_matcher(struct ibv_context *context, const struct mlx5dv_flow_matcher_attr *attributes,
                                    const struct flow_table *table)
{
	struct flow_matcher matcher = {*table, attributes->priority};

	(void)context;
	copy_match(matcher.mask, attributes->match_mask);
	/* The driver probes for features by trying to match on them. */
	for (unsigned i = HEADER_FIELD_BYTES; i < MATCH_BYTES; i++) {
		if (matcher.mask[i]) {
			errno = EOPNOTSUPP;
			return NULL;
		}
	}
	return duplicate(&matcher, sizeof(matcher));
}

struct flow_action *create_queue_action(const struct object *tir)
{
	return duplicate(&(struct flow_action){.tir = tir->number}, sizeof(struct flow_action));
}

struct flow_action *create_jump_action(const struct flow_table *table)
{
	return duplicate(&(struct flow_action){.next_level = table->level}, sizeof(struct flow_action));
}

struct flow_action *create_drop_action(void)
{
	return calloc(1, sizeof(struct flow_action));
}

struct object *create_rule(const struct flow_matcher *matcher, const struct mlx5dv_flow_match_parameters *value,
                           size_t action_count, struct flow_action *actions[])
{
	struct device *device = matcher->table.domain.device;

	if (device->is_removed || action_count != 1) {
		errno = device->is_removed ? EIO : EOPNOTSUPP;
		return NULL;
	}
	pthread_mutex_lock(&device->lock);

	struct rule *rule = object_create(device, OBJECT_RULE, sizeof(*rule));

	rule->matcher = *matcher;
	rule->action = *actions[0];
	copy_match(rule->value, value);
	REG(device, rules)++;
	pthread_mutex_unlock(&device->lock);
	return &rule->object;
}

int destroy_rule(struct object *rule)
{
	REG(rule->device, rules)--;
	return command_destroy(rule);
}

/* Lay the frame's headers out as a rule does. */
static void extract_fields(const struct frame *frame, uint8_t fields[HEADER_FIELD_BYTES])
{
	const uint8_t *ip = frame->data + ETH_HLEN;
	unsigned type = field_get(frame->data, 96, 16), left = frame->length - ETH_HLEN, ip_length, protocol;

	memcpy(fields, frame->data + ETH_ALEN, ETH_ALEN + 2); /* The source and the EtherType. */
	memcpy(fields + 8, frame->data, ETH_ALEN);
	if (frame->is_tagged) {
		field_set(fields, 0x70, 16, frame->tag);
		field_set(fields, 0x90, 1, 1); /* cvlan_tag */
	}
	if (type == ETH_P_IP && left >= 20) {
		bool is_fragment = field_get(ip, 50, 14);

		ip_length = is_fragment ? left : 4 * (ip[0] & 0xfu);
		protocol = ip[9];
		field_set(fields, 0x88, 8, ip[1]); /* DSCP and ECN */
		field_set(fields, 0x92, 1, is_fragment);
		memcpy(fields + 44, ip + 12, 4); /* The source and the destination. */
		memcpy(fields + 60, ip + 16, 4);
	} else if (type == ETH_P_IPV6 && left >= 40) {
		ip_length = 40;
		protocol = ip[6];
		field_set(fields, 0x88, 8, field_get(ip, 4, 8));
		memcpy(fields + 32, ip + 8, 32);
	} else {
		return;
	}
	field_set(fields, 0x80, 8, protocol);
	field_set(fields, 0x93, 4, ip[0] >> 4); /* ip_version */
	if (protocol == IPPROTO_UDP && left >= ip_length + 8)
		memcpy(fields + 28, ip + ip_length, 4); /* Both ports. */
}

static bool matches(const struct rule *rule, const uint8_t fields[HEADER_FIELD_BYTES])
{
	uint8_t difference = 0;

	for (unsigned i = 0; i < HEADER_FIELD_BYTES; i++)
		difference |= (fields[i] ^ rule->value[i]) & rule->matcher.mask[i];
	return !difference;
}

static const struct rule *best_rule(const struct device *device, uint32_t level, const uint8_t *fields)
{
	const struct rule *best = NULL;

	for (const struct object *object = device->objects; object; object = object->next) {
		const struct rule *rule = (const struct rule *)object;

		if (object->type == OBJECT_RULE && rule->matcher.table.domain.receives &&
		    rule->matcher.table.level == level && matches(rule, fields) &&
		    (!best || rule->matcher.priority < best->matcher.priority))
			best = rule;
	}
	return best;
}

struct wq *steer(struct device *device, const struct frame *frame)
{
	uint8_t fields[HEADER_FIELD_BYTES] = {0};

	extract_fields(frame, fields);

	const struct rule *rule = best_rule(device, 0, fields);

	while (rule && rule->action.next_level > rule->matcher.table.level)
		rule = best_rule(device, rule->action.next_level, fields);

	const struct object *tir = rule ? object_find(device, OBJECT_TIR, rule->action.tir) : NULL;
	const struct object *rqt = tir ? object_find(device, OBJECT_RQT, tir->target) : NULL;
	struct wq *rq = rqt ? object_find(device, OBJECT_RQ, rqt->target) : NULL;

	return rq && !is_drop_queue(rq) ? rq : NULL;
}
