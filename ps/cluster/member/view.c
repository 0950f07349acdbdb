#include "cluster/member/view.h"

#include <stdlib.h>

struct ps_view *ps_view_new(const struct ps_membership *info, const struct ps_message *welcome)
{
	struct ps_view *view = calloc(1, sizeof(*view));

	if (!view)
		return NULL;
	view->presences = calloc(info->worker_capacity + info->reader_capacity + 1, sizeof(*view->presences));
	view->workers = calloc(info->worker_capacity + 1, sizeof(*view->workers));
	ps_view_keep(view, &view->welcome, welcome);
	if (!view->presences || !view->workers || view->lacks_memory) {
		ps_view_free(view, info);
		return NULL;
	}
	for (uint32_t rank = 0; rank < info->worker_count; rank++)
		view->presences[rank] = (struct ps_known_presence){.is_known = true, .presence = PS_WORKER_JOINED};
	return view;
}

void ps_view_free(struct ps_view *view, const struct ps_membership *info)
{
	if (!view)
		return;
	for (uint32_t rank = 0; view->workers && rank < info->worker_capacity; rank++) {
		ps_bytes_free(&view->workers[rank].state);
		ps_bytes_free(&view->workers[rank].position);
	}
	ps_bytes_free(&view->welcome);
	ps_bytes_free(&view->start);
	ps_bytes_free(&view->map);
	ps_bytes_free(&view->tables);
	free(view->presences);
	free(view->workers);
	free(view);
}

void ps_view_keep(struct ps_view *view, struct ps_bytes *place, const struct ps_message *message)
{
	ps_bytes_free(place);
	ps_message_put(place, message);
	view->lacks_memory |= place->broken;
}

static uint32_t count_tables(const struct ps_view *view)
{
	return (uint32_t)(view->tables.end / sizeof(struct ps_known_table));
}

struct ps_known_table *ps_view_table(const struct ps_view *view, uint64_t id)
{
	return id < count_tables(view) ? (struct ps_known_table *)(void *)view->tables.data + id : NULL;
}

void ps_view_note_table(struct ps_view *view, const struct ps_message *order)
{
	/* A server that joins a running job never hears of the tables that were dropped before it came. */
	static const struct ps_known_table long_gone = {.progress = PS_TABLE_IS_MADE | PS_TABLE_TO_DROP |
	                                                            PS_TABLE_IS_DROPPED};
	struct ps_known_table *known = ps_view_table(view, order->number), table = {.restores = order->status};
	struct ps_codec codec = ps_codec_reading(order);

	if (known && order->type == PS_DROP_TABLE)
		known->progress |= PS_TABLE_TO_DROP;
	if (known || order->type == PS_DROP_TABLE || order->number >= PS_MAX_TABLES ||
	    !ps_code_spec(&codec, &table.spec))
		return;
	for (uint32_t id = count_tables(view); id <= order->number; id++)
		ps_bytes_append(&view->tables, id < order->number ? &long_gone : &table, sizeof(table));
	view->lacks_memory |= view->tables.broken;
}

static void write_presences(const struct ps_view *view, const struct ps_membership *info, struct ps_bytes *out)
{
	for (uint32_t rank = 0; rank < info->worker_capacity + info->reader_capacity; rank++) {
		const struct ps_known_presence *known = &view->presences[rank];
		bool is_reader = rank >= info->worker_capacity;

		/* The scheduler assumes the initial workers, as every node does. */
		if (known->is_known && (known->incarnation || known->presence != PS_WORKER_JOINED))
			ps_message_put(out,
			               &(struct ps_message){.type = PS_PRESENCE,
			                                    .id = known->initial_left,
			                                    .status = (int32_t)known->incarnation,
			                                    .role = is_reader ? TIL_PS_READER : TIL_PS_WORKER,
			                                    .rank = is_reader ? rank - info->worker_capacity : rank,
			                                    .number = known->presence});
	}
}

static void write_tables(const struct ps_view *view, struct ps_bytes *out)
{
	for (uint32_t id = 0; id < count_tables(view); id++) {
		struct ps_known_table *table = ps_view_table(view, id);
		struct ps_bytes body = {0};

		ps_code_spec(&(struct ps_codec){.out = &body}, &table->spec);
		ps_message_put_body(
		        out,
		        (struct ps_message){
		                .type = PS_MAKE_TABLE, .id = table->progress, .status = table->restores, .number = id},
		        &body);
	}
}

void ps_view_write(const struct ps_view *view, const struct ps_membership *info, struct ps_bytes *out)
{
	ps_bytes_append(out, view->welcome.data, view->welcome.end);
	ps_bytes_append(out, view->start.data, view->start.end);
	ps_bytes_append(out, view->map.data, view->map.end);
	write_presences(view, info, out);
	write_tables(view, out);
	for (const struct ps_known_worker *worker = view->workers; worker < view->workers + info->worker_capacity;
	     worker++) {
		ps_bytes_append(out, worker->state.data, worker->state.end);
		ps_bytes_append(out, worker->position.data, worker->position.end);
	}
	ps_message_put(out, &(struct ps_message){.type = PS_VIEW_END,
	                                         .status = view->has_opened_sync,
	                                         .number = view->table_limit,
	                                         .body = &view->barriers,
	                                         .bytes = sizeof(view->barriers)});
}
