/**
 * @file Look inside another running process: its figures and its frames. `tillite top` and `capture` stand on this.
 *
 * Only a process's owner, and root, may attach, from the same network namespace. No call here waits on a process
 * for more than a few seconds, and nothing that a reader does can hold up an lcore.
 */
#ifndef TILLITE_ATTACH_H
#define TILLITE_ATTACH_H

#include <tillite/metrics.h>

TIL_BEGIN_DECLS

struct til_figures;
struct til_capture;

/** One open engine. */
struct til_process {
	int32_t pid;
	uint32_t uid;
	uint32_t instance; /**< Tells apart the engines of one process. */
	char name[48];     /**< As "worker-3". */
};

/** List the engines of every user, by name. Release @p processes with free(). @return How many. */
TIL_API int til_process_list(struct til_process **processes);

enum til_figure_kind {
	TIL_FIGURE_COUNTER,
	TIL_FIGURE_GAUGE,
	TIL_FIGURE_LATENCY
};

/** What a source reported through metrics.h. */
struct til_figure {
	const char *name;
	const char *const *labels; /**< Names and values in turn, ended by NULL. */
	enum til_figure_kind kind;
	uint64_t count;                        /**< Of a counter. */
	double value;                          /**< Of a gauge or a counter. */
	const struct til_histogram *histogram; /**< Of a latency. */
};

/**
 * Take the process's figures as they are now.
 * @retval -EACCES It belongs to another user.
 * @retval -ESRCH It has ended.
 * @retval -ETIMEDOUT It is stopped or frozen.
 */
TIL_API int til_figures_read(const struct til_process *process, struct til_figures **figures);
/** Figures come sorted by name. @return NULL for the first index that is not one. */
TIL_API const struct til_figure *til_figures_at(const struct til_figures *figures, size_t index);
/** The text that the metrics-listen setting serves. Release it with free(). NULL without memory. */
TIL_API char *til_figures_prometheus(const struct til_figures *figures);
TIL_API void til_figures_free(struct til_figures *figures);

/** Zero means the default for every member. */
struct til_capture_options {
	size_t size;          /**< sizeof(struct til_capture_options). */
	const char *filter;   /**< As pcap-filter(7). The lcore runs it, so other frames take no room. */
	uint32_t snap_length; /**< Bytes kept of each frame. */
	size_t buffer_bytes;  /**< For each lcore; rounded up to a power of two. Default 16 MiB. */
};

struct til_captured_frame {
	const uint8_t *data; /**< Valid until the next call on the capture. */
	uint32_t captured_length;
	uint32_t length;
	uint64_t time_ns; /**< Since 1970. */
};

/** Fails as til_figures_read() does, with -EINVAL for a bad filter, or with -EBUSY if four captures are running. */
TIL_API int til_capture_open(const struct til_process *process, const struct til_capture_options *options,
                             struct til_capture **capture);
/** Never waits. @return 1 with a frame, 0 if there is none yet, or -ESRCH once the process's last one was taken. */
TIL_API int til_capture_next(struct til_capture *capture, struct til_captured_frame *frame);
/** How many frames passed the filter but found the buffer full. */
TIL_API uint64_t til_capture_dropped(const struct til_capture *capture);
TIL_API void til_capture_close(struct til_capture *capture);

TIL_END_DECLS

#endif
