/**
 * @file Readers: processes that only pull, from a training job or from servers that serve its checkpoints.
 *
 *     til_ps_open(&(struct til_ps_options){sizeof(struct til_ps_options), .roles = TIL_PS_READER}, &reader);
 *     til_ps_table_find(reader, "items", 0, &items);
 *     til_ps_read_rows(items, ids, count, rows);
 *     til_ps_close(reader);
 *
 * A reader finds the job by the `scheduler` setting. The job never waits for it, and no call or failure of a reader
 * affects the job. Its pulls make no rows, and the servers refuse its other requests with -EPERM. Once the job has
 * ended or has dropped the reader, calls fail with -ECONNABORTED, and til_ps_close() returns 0.
 */
#ifndef TILLITE_PS_READER_H
#define TILLITE_PS_READER_H

#include <tillite/ps.h>

TIL_BEGIN_DECLS

/**
 * On a reader: open a table by its name. If the servers are still making or loading it, this waits for them.
 * @param wait_ns How long to wait for a table that does not exist yet.
 * @retval -ENOENT The job has no such table; the error lists some that it has.
 */
TIL_API int til_ps_table_find(struct til_ps *ps, const char *name, uint64_t wait_ns, struct til_ps_table **table);
/** A table's type, shape and other options, without its name. They are valid until til_ps_close(). */
TIL_API const struct til_ps_table_options *til_ps_table_describe(const struct til_ps_table *table);

TIL_END_DECLS

#endif
