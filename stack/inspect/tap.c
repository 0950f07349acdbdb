/* Where a tap's frames go: the pcap setting's file, and live captures. */
#include "inspect/state.h"
#include "wire/headers.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

static void copy_to_ring(const struct live_capture *capture, unsigned lcore, const struct til_frame *frames, unsigned n,
                         uint64_t time_ns)
{
	struct capture_ring *ring = capture_ring_at(capture->rings, capture->ring_bytes, lcore);
	uint64_t written = atomic_load_explicit(&ring->written, memory_order_relaxed);
	uint64_t taken = atomic_load_explicit(&ring->taken, memory_order_acquire);
	uint64_t dropped = 0;

	for (const struct til_frame *frame = frames; frame < frames + n; frame++) {
		uint32_t kept = frame->length < capture->snap_length ? frame->length : capture->snap_length;
		struct capture_record *record = (void *)&ring->records[written & (capture->ring_bytes - 64)];

		if (capture->filter_length &&
		    !pcap_offline_filter(
		            &(struct bpf_program){capture->filter_length, (struct bpf_insn *)capture->filter},
		            &(struct pcap_pkthdr){.caplen = frame->length, .len = frame->length}, frame->data))
			continue;
		if (written - taken + capture_record_bytes(kept) > capture->ring_bytes) {
			dropped++;
			continue;
		}
		*record = (struct capture_record){time_ns, kept, frame->length};
		memcpy(record->data, frame->data, kept);
		written += capture_record_bytes(kept);
	}
	atomic_store_explicit(&ring->written, written, memory_order_release);
	if (dropped)
		atomic_fetch_add_explicit(&ring->dropped, dropped, memory_order_relaxed);
}

/* The lcore writes the file itself, so that no frame is lost to a slow disk or a sudden death. */
static void copy_to_file(struct tap *tap, const struct til_frame *frames, unsigned n)
{
	struct inspector *inspector = tap->inspector;

	pthread_mutex_lock(&inspector->pcap_lock);
	if (inspector->pcap.dumper) {
		uint64_t time_ns = wall_clock_ns();

		for (unsigned i = 0; i < n; i++)
			pcap_file_add(&inspector->pcap, time_ns, frames[i].data, frames[i].length, frames[i].length);
		if (pcap_file_flush(&inspector->pcap)) {
			til_log(TIL_LOG_ERROR, "%s; the capture ends here", til_last_error());
			pcap_file_close(&inspector->pcap);
		}
	} else {
		atomic_fetch_and(&tap->watchers, ~WATCHER_PCAP_SETTING);
	}
	pthread_mutex_unlock(&inspector->pcap_lock);
}

static void copy_whole_frames(struct tap *tap, const struct til_frame *frames, unsigned n)
{
	/* Pairs with live_capture_stop(): either it sees this flag, or this sees its cleared bit. */
	atomic_store(&tap->copying, true);
	unsigned watchers = atomic_load(&tap->watchers);

	for (unsigned slot = 0; slot < MOST_CAPTURES; slot++)
		if (watchers & 1u << slot)
			copy_to_ring(&tap->inspector->captures[slot], tap->lcore, frames, n, wall_clock_ns());
	atomic_store_explicit(&tap->copying, false, memory_order_release);
	if (watchers & WATCHER_PCAP_SETTING)
		copy_to_file(tap, frames, n);
}

static void copy_joined_frame(struct tap *tap, const struct til_frame *frame)
{
	uint8_t whole[TIL_MAX_FRAME];
	uint16_t length = frame->length + frame->external_length;

	memcpy(whole, frame->data, frame->length);
	memcpy(whole + frame->length, frame->external, frame->external_length);
	memcpy(whole + length, frame->data + frame->length, TIL_ICRC_SIZE);
	copy_whole_frames(tap, &(struct til_frame){.data = whole, .length = length + TIL_ICRC_SIZE}, 1);
}

void tap_copy_frames(struct tap *tap, const struct til_frame *frames, unsigned n)
{
	for (unsigned first = 0, end; first < n; first = end + 1) {
		for (end = first; end < n && !frames[end].external_length;)
			end++;
		if (end > first)
			copy_whole_frames(tap, frames + first, end - first);
		if (end < n)
			copy_joined_frame(tap, &frames[end]);
	}
}

/* Every page is there before an lcore touches it, and the reader cannot shrink the file under the lcore. */
static int map_rings(size_t bytes, void **rings)
{
	int fd = memfd_create("tillite-capture", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	if (fd >= 0 && fallocate(fd, 0, 0, (off_t)bytes) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0) {
		void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);

		if (mapped != MAP_FAILED) {
			madvise(mapped, bytes, MADV_DONTFORK);
			*rings = mapped;
			return fd;
		}
	}
	int error = til_fail(-errno, "it has no room for %zu bytes of buffer: %s", bytes, strerror(errno));

	if (fd >= 0)
		close(fd);
	return error;
}

int live_capture_start(struct inspector *inspector, const struct attach_request *request, int *memory_fd)
{
	uint32_t bytes = request->ring_bytes;
	int slot = 0;

	while (slot < MOST_CAPTURES && inspector->captures[slot].rings)
		slot++;
	if (slot == MOST_CAPTURES)
		return til_fail(-EBUSY, "%d captures of it are running already; end one", MOST_CAPTURES);
	struct live_capture *capture = &inspector->captures[slot];

	_Static_assert(sizeof(capture->filter) == sizeof(request->filter), "an instruction is 8 bytes");
	memcpy(capture->filter, request->filter, sizeof(capture->filter));
	if (bytes < CAPTURE_LEAST_BYTES || bytes > CAPTURE_MOST_BYTES || (bytes & (bytes - 1)) ||
	    request->snap_length > TIL_MAX_FRAME || request->filter_length > ATTACH_MAX_FILTER ||
	    (request->filter_length && !bpf_validate(capture->filter, (int)request->filter_length)))
		return til_fail(-EINVAL, "it refused the capture's buffer size, snap length or filter");
	*memory_fd = map_rings(inspector->lcores * capture_ring_stride(bytes), &capture->rings);
	if (*memory_fd < 0)
		return *memory_fd;
	capture->ring_bytes = bytes;
	capture->snap_length = request->snap_length;
	capture->filter_length = request->filter_length;
	for (unsigned lcore = 0; lcore < inspector->lcores; lcore++)
		atomic_fetch_or(&inspector->taps[lcore].watchers, 1u << slot);
	return slot;
}

void live_capture_stop(struct inspector *inspector, int slot)
{
	struct live_capture *capture = &inspector->captures[slot];

	for (unsigned lcore = 0; lcore < inspector->lcores; lcore++) {
		atomic_fetch_and(&inspector->taps[lcore].watchers, ~(1u << slot));
		while (atomic_load(&inspector->taps[lcore].copying))
			sched_yield();
	}
	munmap(capture->rings, inspector->lcores * capture_ring_stride(capture->ring_bytes));
	capture->rings = NULL;
}
