#include "copies.h"

#include "server/replica/replica.h"
#include "store/frozen.h"

#define COPIES_OF(pointer, member) PS_OWNER_OF(pointer, struct copies, member)

static void require(bool holds)
{
	if (!holds)
		abort();
}

/* An exact allocation, so that reading past a payload's end is caught. */
static int write_log(struct ps_channel *channel, const void *data, uint32_t bytes, uint64_t address, uint32_t rkey,
                     void *cookie)
{
	struct copies *copies = COPIES_OF(channel, sending);
	uint8_t *payload = memcpy(malloc(bytes), data, bytes);

	(void)address, (void)rkey;
	payload[copies->damage_at % bytes] ^= copies->damage;
	copies->is_damaged |= copies->damage;
	copies->damage = 0;
	if (copies->is_open)
		copies->accepted.written(copies->accepted.context, &(struct til_payload){payload, bytes});
	free(payload);
	copies->cookie = cookie;
	return 0;
}

static void stop_sending(struct ps_channel *channel)
{
	COPIES_OF(channel, sending)->cookie = NULL;
}

static void stop_receiving(struct ps_channel *channel)
{
	COPIES_OF(channel, receiving)->is_open = false;
}

static int connect_log(struct ps_transport *transport, const struct ps_connect *how, struct ps_channel **channel)
{
	static const struct ps_channel_ops sending = {
	        .write = write_log, .stop = stop_sending, .destroy = stop_sending};
	static const struct ps_channel_ops receiving = {.stop = stop_receiving, .destroy = stop_receiving};
	struct copies *copies = COPIES_OF(transport, transport);
	struct ps_acceptor acceptor = ps_shard_acceptor(copies->backup);

	copies->sending.ops = &sending;
	copies->receiving.ops = &receiving;
	require(!acceptor.validate(acceptor.context, how->request_data, how->request_bytes) &&
	        !acceptor.accept(acceptor.context, how->request_data, &copies->receiving, 0, &copies->accepted));
	copies->how = *how;
	copies->is_open = true;
	copies->is_announced = false;
	*channel = &copies->sending;
	return 0;
}

/* Whatever the workers send, a backup can apply what its primary has logged. */
static void on_report(void *context, uint32_t shard, uint32_t epoch, enum ps_shard_report report, const char *why)
{
	struct copies *copies = context;

	(void)shard, (void)epoch, (void)why;
	require(report != PS_BACKUP_FAILED || copies->is_damaged);
	if (report == PS_BACKUP_CAUGHT_UP)
		copies->partition.backup_state = PS_BACKUP_CURRENT;
}

static void add_table_to(struct ps_shard *shard, uint32_t id, const struct ps_table_spec *spec)
{
	struct ps_table *table;

	require(!ps_table_create(shard, id, spec, &table));
	ps_shard_add_table(shard, table);
}

static void add_backup(struct copies *copies, enum ps_backup_state state)
{
	const struct ps_shard *primary = copies->primary;
	struct ps_shard_address address = {&copies->transport};

	copies->options.role = PS_BACKUP;
	copies->options.epoch = copies->partition.backup_epoch = ++copies->partition.primary_epoch;
	copies->partition.backup_state = state;
	require(!ps_shard_create(&copies->options, &copies->backup));
	for (uint32_t rank = 0; rank < ps_shard_peer_count(primary); rank++) {
		if (primary->peers[rank].state == PS_PEER_PRESENT)
			ps_shard_worker_joined(copies->backup, rank, primary->peers[rank].incarnation);
		else
			ps_shard_worker_gone(copies->backup, rank, true);
	}
	for (uint32_t id = 0; id < ps_shard_table_limit(primary); id++)
		if (ps_shard_table(primary, id))
			add_table_to(copies->backup, id, ps_store_spec(ps_table_store(ps_shard_table(primary, id))));
	require(!ps_shard_lead(copies->primary, &copies->partition, &address, &address));
}

void copies_create(struct copies *copies, const struct ps_shard_options *options, bool has_backup)
{
	static const struct ps_transport_ops ops = {.connect = connect_log};

	*copies = (struct copies){{&ops}, .options = *options, .now_ns = 1};
	copies->options.context = copies;
	copies->options.report = on_report;
	copies->options.role = has_backup ? PS_PRIMARY : PS_ONLY_COPY;
	copies->options.epoch = has_backup;
	require(!ps_shard_create(&copies->options, &copies->primary));
	if (has_backup)
		add_backup(copies, PS_BACKUP_CURRENT);
}

void copies_destroy(struct copies *copies)
{
	ps_shard_destroy(copies->primary);
	if (copies->backup)
		ps_shard_destroy(copies->backup);
}

void copies_work(struct copies *copies)
{
	copies->now_ns += copies->backup ? PS_LEASE_NS / 4 : 1;
	ps_shard_work(copies->primary, copies->now_ns);
	if (!copies->backup)
		return;
	ps_shard_work(copies->backup, copies->now_ns);
	if (copies->is_open && !copies->is_announced)
		copies->how.events->connected(copies->how.context, copies->accepted.accept_data,
		                              sizeof(copies->accepted.accept_data));
	copies->is_announced = true;
	if (copies->cookie)
		copies->how.events->sent(copies->how.context, copies->cookie);
	copies->cookie = NULL;
}

void copies_add_table(struct copies *copies, uint32_t id, const struct ps_table_spec *spec)
{
	add_table_to(copies->primary, id, spec);
	if (copies->backup)
		add_table_to(copies->backup, id, spec);
}

bool copies_fail_over(struct copies *copies)
{
	if (copies->is_damaged || copies->partition.backup_state != PS_BACKUP_CURRENT)
		return false;
	ps_shard_destroy(copies->primary);
	copies->primary = copies->backup;
	add_backup(copies, PS_BACKUP_COPYING);
	for (uint64_t until_ns = copies->now_ns + 2 * PS_TAKE_OVER_NS; copies->now_ns < until_ns;)
		copies_work(copies);
	return true;
}
