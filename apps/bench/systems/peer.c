#include "systems/peer.h"
#include "store/store.h"
#include "tables.h"

#include <string.h>

#define ROW_BYTES (ROW_LENGTH * sizeof(float))
#define MERGE_SLOTS (4 * BATCH_IDS)

static struct ps_store *stores[MAX_TABLES];
static struct ps_update updates[MAX_TABLES];
static uint32_t acknowledgement;

/* A sparse push's payload: its distinct ids, then the sum of each one's rows. One is in flight at a time. */
static struct iovec merge_repeats(const struct request *request, uint32_t *count)
{
	static _Alignas(64) uint64_t payload[BATCH_IDS * (1 + ROW_BYTES / sizeof(uint64_t))];
	uint16_t slots[MERGE_SLOTS] = {0}, places[BATCH_IDS];
	uint32_t distinct = 0;

	for (size_t i = 0; i < request->id_count; i++) {
		unsigned slot = request->ids[i] * UINT64_C(0x9e3779b97f4a7c15) >> 32 & (MERGE_SLOTS - 1);

		while (slots[slot] && payload[slots[slot] - 1] != request->ids[i])
			slot = (slot + 1) % MERGE_SLOTS;
		if (!slots[slot]) {
			payload[distinct] = request->ids[i];
			slots[slot] = ++distinct;
		}
		places[i] = slots[slot] - 1;
	}

	float(*restrict sums)[ROW_LENGTH] = (void *)(payload + distinct);
	const float(*restrict rows)[ROW_LENGTH] = request->values;

	memset(sums, 0, distinct * ROW_BYTES);
	for (size_t i = 0; i < request->id_count; i++)
		for (unsigned column = 0; column < ROW_LENGTH; column++)
			sums[places[i]][column] += rows[i][column];
	*count = distinct;
	return (struct iovec){payload, distinct * (sizeof(uint64_t) + ROW_BYTES)};
}

void pipeline_add(struct pipeline *pipeline, struct request *request)
{
	pipeline->requests[pipeline->started++ % PIPELINE_DEPTH] = request;
}

bool pipeline_next_piece(struct pipeline *pipeline, size_t piece_bytes, struct piece *piece, struct iovec *payload)
{
	if (pipeline->sent == pipeline->started)
		return false;

	const struct request *request = pipeline->requests[pipeline->sent % PIPELINE_DEPTH];
	size_t left = node.tables[request->table].length - pipeline->next_element, most = piece_bytes / sizeof(float);

	*piece = (struct piece){request->operation, left <= most, request->table, left <= most ? left : most,
	                        pipeline->next_element};
	if (!request->ids) {
		*payload = (struct iovec){(float *)request->values + piece->at, piece_payload_bytes(piece)};
	} else if (request->operation == TIL_PS_PUSH) {
		*payload = merge_repeats(request, &piece->count);
	} else {
		piece->count = request->id_count;
		*payload = (struct iovec){(void *)request->ids, piece_payload_bytes(piece)};
	}
	pipeline->next_element = piece->last ? 0 : pipeline->next_element + piece->count;
	pipeline->sent += piece->last;
	return true;
}

static struct iovec reply_place(const struct request *request)
{
	if (request->operation == TIL_PS_PUSH)
		return (struct iovec){&acknowledgement, sizeof(acknowledgement)};
	return (struct iovec){request->result, request->ids ? request->id_count * ROW_BYTES
	                                                    : node.tables[request->table].length * sizeof(float)};
}

unsigned pipeline_expected(const struct pipeline *pipeline, struct iovec *places, unsigned most)
{
	unsigned n = 0;

	for (; n < most && pipeline->answered + n != pipeline->started; n++)
		places[n] = reply_place(pipeline->requests[(pipeline->answered + n) % PIPELINE_DEPTH]);
	if (n) {
		places[0].iov_base = (char *)places[0].iov_base + pipeline->bytes_received;
		places[0].iov_len -= pipeline->bytes_received;
	}
	return n;
}

void pipeline_received(struct pipeline *pipeline, size_t bytes)
{
	for (pipeline->bytes_received += bytes; pipeline->bytes_received;) {
		struct request *request = pipeline->requests[pipeline->answered % PIPELINE_DEPTH];
		size_t whole = reply_place(request).iov_len;

		if (pipeline->bytes_received < whole)
			return;
		pipeline->bytes_received -= whole;
		pipeline->answered++;
		request_set_done(request, true);
	}
}

void peer_create_tables(void)
{
	for (unsigned i = 0; i < node.table_count; i++) {
		struct til_ps_table_options options = node.tables[i];
		struct ps_store_place place = {.shard_count = 1, .range = {0, options.length}, .numa_node = -1};
		struct ps_table_spec spec;

		options.name = "peer";
		node_check(ps_spec_from_options(&options, &spec));
		node_check(ps_store_create(&spec, &place, &stores[i]));
	}
}

size_t piece_payload_bytes(const struct piece *piece)
{
	bool pushes = piece->operation & TIL_PS_PUSH;

	if (node.tables[piece->table].length)
		return pushes ? piece->count * sizeof(float) : 0;
	return piece->count * (sizeof(uint64_t) + (pushes ? ROW_BYTES : 0));
}

static struct iovec apply_sparse(const struct piece *piece, const uint64_t *ids)
{
	static _Alignas(64) float rows[BATCH_IDS][ROW_LENGTH];
	struct ps_store *store = stores[piece->table];

	if (piece->operation == TIL_PS_PULL) {
		node_check(ps_sparse_pull(store, ids, piece->count, rows));
		return (struct iovec){rows, piece->count * ROW_BYTES};
	}
	node_check(ps_sparse_update(store, &updates[piece->table], ids, piece->count, ids + piece->count, false));
	return (struct iovec){&acknowledgement, sizeof(acknowledgement)};
}

struct iovec piece_apply(const struct piece *piece, const void *payload)
{
	struct ps_store *store = stores[piece->table];

	if (piece->operation & TIL_PS_PUSH && !piece->at)
		ps_store_begin_update(store, 1, &updates[piece->table]);
	if (!node.tables[piece->table].length)
		return apply_sparse(piece, payload);
	if (piece->operation & TIL_PS_PUSH)
		ps_dense_update(store, &updates[piece->table], piece->at, piece->count, payload, NULL);
	if (piece->operation & TIL_PS_PULL)
		return (struct iovec){(float *)ps_dense_values(store) + piece->at, piece->count * sizeof(float)};
	return (struct iovec){&acknowledgement, piece->last ? sizeof(acknowledgement) : 0};
}
