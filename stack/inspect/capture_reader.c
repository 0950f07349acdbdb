/* The reader's side of a live capture: it takes frames straight from the lcores' rings. */
#include "inspect/protocol.h"

#include <errno.h>
#include <pcap/pcap.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	USUAL_RING_BYTES = 16 << 20
};

struct til_capture {
	int fd;
	unsigned lcores;
	uint32_t ring_bytes;
	void *rings;
	struct capture_ring *lent; /* Holds the frame that the caller has. */
	size_t lent_bytes;
};

static int check_filter(const char *filter, const struct bpf_program *program)
{
	if (program->bf_len > ATTACH_MAX_FILTER)
		return til_fail(-EINVAL, "the filter needs over %d instructions; shorten it", ATTACH_MAX_FILTER);
	for (unsigned i = 0; i < program->bf_len; i++)
		if (program->bf_insns[i].code == (BPF_JMP | BPF_JA) && (int32_t)program->bf_insns[i].k < 0)
			return til_fail(-EINVAL, "the filter \"%.200s\" loops, which an lcore cannot afford", filter);
	return 0;
}

static int compile_filter(const char *filter, struct attach_request *request)
{
	pcap_t *format = pcap_open_dead(DLT_EN10MB, TIL_MAX_FRAME);
	struct bpf_program program = {0};
	int error;

	if (!format)
		return til_fail(-ENOMEM, "no memory for the filter");
	if (pcap_compile(format, &program, filter, 1, PCAP_NETMASK_UNKNOWN) != 0)
		error = til_fail(-EINVAL, "the filter \"%.200s\" is wrong: %s; see pcap-filter(7)", filter,
		                 pcap_geterr(format));
	else
		error = check_filter(filter, &program);
	if (!error && program.bf_insns) {
		request->filter_length = program.bf_len;
		memcpy(request->filter, program.bf_insns, program.bf_len * sizeof(*program.bf_insns));
	}
	pcap_freecode(&program);
	pcap_close(format);
	return error;
}

static int make_request(const struct til_capture_options *given, struct attach_request *request)
{
	struct til_capture_options options;
	int error = til_options_copy(&options, sizeof(options), given, "til_capture_options");

	if (error)
		return error;
	if (options.buffer_bytes > CAPTURE_MOST_BYTES)
		return til_fail(-EINVAL, "a capture's buffer may be 1 GiB at most");
	bool whole = !options.snap_length || options.snap_length > TIL_MAX_FRAME;

	*request = (struct attach_request){.version = ATTACH_VERSION,
	                                   .question = ATTACH_CAPTURE,
	                                   .snap_length = whole ? TIL_MAX_FRAME : options.snap_length,
	                                   .ring_bytes = options.buffer_bytes ? CAPTURE_LEAST_BYTES : USUAL_RING_BYTES};
	while (request->ring_bytes < options.buffer_bytes)
		request->ring_bytes *= 2;
	return options.filter && *options.filter ? compile_filter(options.filter, request) : 0;
}

static int map_rings(struct til_capture *capture, int memory_fd)
{
	size_t bytes = capture->lcores * capture_ring_stride(capture->ring_bytes);
	struct stat memory;

	if (fstat(memory_fd, &memory) != 0 || (size_t)memory.st_size < bytes)
		return til_fail(-EPROTO, "the process sent no buffer for the capture");
	void *rings = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);

	if (rings == MAP_FAILED)
		return til_fail(-errno, "cannot map the capture's buffer: %s", strerror(errno));
	capture->rings = rings;
	return 0;
}

int til_capture_open(const struct til_process *process, const struct til_capture_options *options,
                     struct til_capture **capture)
{
	struct attach_request request = {0};
	struct attach_reply reply = {0};
	int memory_fd = -1, error = make_request(options, &request);

	if (error)
		return error;
	struct til_capture *opened = calloc(1, sizeof(*opened));

	if (!opened)
		return til_fail(-ENOMEM, "no memory for a capture");
	opened->fd = attach_ask(process, &request, &reply, &memory_fd);
	opened->lcores = reply.lcores;
	opened->ring_bytes = request.ring_bytes;
	error = opened->fd < 0 ? opened->fd : map_rings(opened, memory_fd);
	if (opened->fd >= 0 && memory_fd >= 0)
		close(memory_fd);
	if (error)
		til_capture_close(opened);
	*capture = error ? NULL : opened;
	return error;
}

/* Lend the earliest frame of any lcore. */
static bool take_earliest(struct til_capture *capture, struct til_captured_frame *frame)
{
	for (unsigned lcore = 0; lcore < capture->lcores; lcore++) {
		struct capture_ring *ring = capture_ring_at(capture->rings, capture->ring_bytes, lcore);
		uint64_t taken = atomic_load_explicit(&ring->taken, memory_order_relaxed);
		const struct capture_record *record = (void *)&ring->records[taken & (capture->ring_bytes - 64)];

		if (atomic_load_explicit(&ring->written, memory_order_acquire) == taken ||
		    (capture->lent && record->time_ns >= frame->time_ns))
			continue;
		*frame = (struct til_captured_frame){record->data, record->captured_length, record->length,
		                                     record->time_ns};
		if (frame->captured_length > TIL_MAX_FRAME)
			frame->captured_length = TIL_MAX_FRAME;
		capture->lent = ring;
		capture->lent_bytes = capture_record_bytes(frame->captured_length);
	}
	return capture->lent;
}

int til_capture_next(struct til_capture *capture, struct til_captured_frame *frame)
{
	if (capture->lent)
		atomic_fetch_add_explicit(&capture->lent->taken, capture->lent_bytes, memory_order_release);
	capture->lent = NULL;
	if (take_earliest(capture, frame))
		return 1;
	if (poll(&(struct pollfd){capture->fd, POLLIN}, 1, 0) <= 0)
		return 0;
	/* It may have written its last frames since the look above. */
	return take_earliest(capture, frame) ? 1 : til_fail(-ESRCH, "the process has ended");
}

uint64_t til_capture_dropped(const struct til_capture *capture)
{
	uint64_t dropped = 0;

	for (unsigned lcore = 0; lcore < capture->lcores; lcore++)
		dropped += atomic_load(&capture_ring_at(capture->rings, capture->ring_bytes, lcore)->dropped);
	return dropped;
}

void til_capture_close(struct til_capture *capture)
{
	if (!capture)
		return;
	if (capture->rings)
		munmap(capture->rings, capture->lcores * capture_ring_stride(capture->ring_bytes));
	if (capture->fd >= 0)
		close(capture->fd);
	free(capture);
}
