#include "inspect/inspector.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <glob.h>
#include <pcap/pcap.h>
#include <pthread.h>
#include <stdlib.h>
#include <tillite/attach.h>
#include <unistd.h>

enum {
	ETHERTYPE_AT = 12,
	SERIAL_AT = 16
};

static char folder[] = "/tmp/tillite-inspect-XXXXXX";
static struct inspector *inspector;
static struct til_process self;

static void open_inspector(const char *setting)
{
	struct til_settings *settings;
	struct til_process *all;

	clearenv();
	setenv("TILLITE_CONFIG", "/dev/null", 1);
	cr_assert_not_null(mkdtemp(folder));
	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0, "%s", til_last_error());
	cr_assert_eq(til_settings_set(settings, setting, folder), 0);
	cr_assert_eq(inspector_open(&(struct inspector_options){settings, "a test/1", NULL, 2}, &inspector), 0, "%s",
	             til_last_error());
	til_settings_free(settings);
	for (int i = til_process_list(&all); i-- > 0;)
		if (all[i].pid == getpid())
			self = all[i];
	free(all);
	cr_assert_str_eq(self.name, "a_test_1", "the process is listed, under a name fit for a file");
}

static void close_inspector(void)
{
	inspector_close(inspector);
	inspector = NULL;
}

/* The only file in the folder, unlinked and open for reading, or NULL. */
static pcap_t *take_file(void)
{
	char pattern[64], why[PCAP_ERRBUF_SIZE];
	glob_t found;

	snprintf(pattern, sizeof(pattern), "%s/*", folder);
	if (glob(pattern, 0, NULL, &found))
		return NULL;
	cr_assert_eq(found.gl_pathc, 1);
	pcap_t *file = pcap_open_offline(found.gl_pathv[0], why);

	cr_assert_not_null(file, "%s", why);
	unlink(found.gl_pathv[0]);
	globfree(&found);
	return file;
}

static void finish(void)
{
	close_inspector();
	rmdir(folder);
}

TestSuite(inspect, .fini = finish, .timeout = 60);

/* Even serial numbers are IPv4 and odd ones ARP. */
static void show_frame(unsigned lcore, uint32_t serial, uint16_t length)
{
	uint8_t data[TIL_MAX_FRAME];

	memset(data, (uint8_t)serial, sizeof(data));
	memcpy(data + ETHERTYPE_AT, serial % 2 ? "\x08\x06" : "\x08\x00", 2);
	memcpy(data + SERIAL_AT, &serial, sizeof(serial));
	tap_frames(inspector_tap(inspector, lcore), &(struct til_frame){.data = data, .length = length}, 1,
	           til_clock_ns());
}

static uint32_t serial_of(const uint8_t *data)
{
	uint32_t serial;

	memcpy(&serial, data + SERIAL_AT, sizeof(serial));
	return serial;
}

static struct til_capture *start_capture(struct til_capture_options options)
{
	struct til_capture *capture;

	options.size = sizeof(options);
	cr_assert_eq(til_capture_open(&self, &options, &capture), 0, "%s", til_last_error());
	return capture;
}

Test(inspect, the_pcap_setting_has_every_frame_on_disk_before_the_process_closes)
{
	struct pcap_pkthdr *header;
	const uint8_t *data;

	open_inspector("pcap");
	for (uint32_t serial = 0; serial < 300; serial++)
		show_frame(serial % 2, serial, TIL_MAX_FRAME);
	pcap_t *file = take_file();

	for (uint32_t serial = 0; serial < 300; serial++) {
		cr_assert_eq(pcap_next_ex(file, &header, &data), 1, "frame %u is there", serial);
		cr_assert(serial_of(data) == serial && header->caplen == TIL_MAX_FRAME, "frame %u is whole", serial);
	}
	cr_expect_eq(pcap_next_ex(file, &header, &data), PCAP_ERROR_BREAK);
	pcap_close(file);
}

Test(inspect, a_failure_leaves_the_latest_headers_once)
{
	struct pcap_pkthdr *header;
	const uint8_t *data;

	open_inspector("failure-dir");
	for (uint32_t serial = 0; serial < 1000; serial++)
		show_frame(1, serial, 1082);
	tap_connection_failed(inspector_tap(inspector, 1));
	tap_connection_failed(inspector_tap(inspector, 1));
	show_frame(1, 5000, 1082);
	close_inspector();
	pcap_t *file = take_file();

	cr_assert_not_null(file);
	for (uint32_t serial = 1000 - TAP_RECENT_FRAMES; serial < 1000; serial++) {
		cr_assert_eq(pcap_next_ex(file, &header, &data), 1);
		cr_assert(serial_of(data) == serial && header->len == 1082 && header->caplen == TAP_HEADER_BYTES);
	}
	cr_expect_lt(labs(header->ts.tv_sec - time(NULL)), 60, "times are the wall clock's");
	cr_expect_eq(pcap_next_ex(file, &header, &data), PCAP_ERROR_BREAK, "later frames are not in it");
	pcap_close(file);
}

Test(inspect, a_capture_filters_cuts_and_outlasts_the_process)
{
	struct til_captured_frame frame;

	open_inspector("failure-dir");
	struct til_capture *capture = start_capture((struct til_capture_options){.filter = "arp", .snap_length = 100});

	cr_expect_eq(til_capture_next(capture, &frame), 0, "nothing has come yet");
	for (uint32_t serial = 0; serial < 20; serial++)
		show_frame(serial / 10, serial, 500);
	close_inspector();
	for (uint32_t serial = 1; serial < 20; serial += 2) {
		cr_assert_eq(til_capture_next(capture, &frame), 1);
		cr_expect(serial_of(frame.data) == serial && frame.captured_length == 100 && frame.length == 500);
	}
	cr_expect_eq(til_capture_next(capture, &frame), -ESRCH);
	til_capture_close(capture);
}

Test(inspect, a_frame_sent_from_registered_memory_is_captured_whole)
{
	uint8_t buffer[TAP_HEADER_BYTES] = "headICRC";
	struct til_frame frames[] = {
	        {.data = buffer, .length = 8},
	        {.data = buffer, .length = 4, .external = "payload", .external_length = 7},
	        {.data = buffer, .length = 4},
	};
	const char *expected[] = {"headICRC", "headpayloadICRC", "head"};
	struct til_captured_frame frame;

	open_inspector("failure-dir");
	struct til_capture *capture = start_capture((struct til_capture_options){.buffer_bytes = 1});

	tap_frames(inspector_tap(inspector, 0), frames, 3, 0);
	for (int i = 0; i < 3; i++) {
		cr_assert_eq(til_capture_next(capture, &frame), 1);
		cr_assert_eq(frame.length, strlen(expected[i]));
		cr_expect_arr_eq(frame.data, expected[i], frame.length);
	}
	til_capture_close(capture);
}

Test(inspect, a_reader_that_falls_behind_loses_frames_and_knows_how_many)
{
	struct til_captured_frame frame;
	uint32_t shown = 0, read = 0;

	open_inspector("failure-dir");
	struct til_capture *capture = start_capture((struct til_capture_options){.buffer_bytes = 65536});

	for (int lap = 0; lap < 50; lap++) {
		for (int i = 0; i < 40; i++, shown++)
			show_frame(0, shown, (uint16_t)(60 + shown * 997 % (TIL_MAX_FRAME - 59)));
		for (; til_capture_next(capture, &frame) == 1; read++) {
			uint32_t serial = serial_of(frame.data);

			cr_assert_eq(frame.captured_length, 60 + serial * 997 % (TIL_MAX_FRAME - 59));
			cr_assert_eq(frame.data[frame.captured_length - 1], (uint8_t)serial,
			             "whole, across the ring's end too");
		}
	}
	cr_expect(read > shown / 2 && read < shown, "%u of %u fitted", read, shown);
	cr_expect_eq(read + til_capture_dropped(capture), shown);
	til_capture_close(capture);
}

static void *show_frames_until(void *stop)
{
	for (uint32_t serial = 0; !atomic_load((atomic_bool *)stop); serial++)
		show_frame(0, serial, TIL_MAX_FRAME);
	return NULL;
}

Test(inspect, captures_come_and_go_under_traffic)
{
	atomic_bool stop = false;
	pthread_t lcore;

	open_inspector("failure-dir");
	pthread_create(&lcore, NULL, show_frames_until, &stop);
	for (int i = 0; i < 30; i++) {
		struct til_capture *capture = start_capture((struct til_capture_options){.buffer_bytes = 65536});
		struct til_captured_frame frame;

		while (til_capture_next(capture, &frame) == 0)
			usleep(100);
		cr_expect_eq(frame.data[TIL_MAX_FRAME - 1], (uint8_t)serial_of(frame.data));
		til_capture_close(capture);
	}
	stop = true;
	pthread_join(lcore, NULL);
}

Test(inspect, a_fifth_capture_and_a_wrong_filter_are_refused)
{
	struct til_capture_options wrong = {.size = sizeof(wrong), .filter = "udp prot 4791"};
	struct til_capture *captures[5];

	open_inspector("failure-dir");
	cr_expect_eq(til_capture_open(&self, &wrong, &captures[0]), -EINVAL);
	for (int i = 0; i < 4; i++)
		captures[i] = start_capture((struct til_capture_options){.buffer_bytes = 1});
	cr_expect_eq(til_capture_open(&self, NULL, &captures[4]), -EBUSY, "%s", til_last_error());
	for (int i = 0; i < 4; i++)
		til_capture_close(captures[i]);
}

static void report_some(void *context, struct til_metrics *metrics)
{
	til_metrics_counter(metrics, "pushes_total", (const char *[]){"table", "a\"b\\c\n\xff\xc3\xa9", NULL},
	                    UINT64_MAX);
	til_metrics_gauge(metrics, "fill ratio", NULL, 0.5);
	til_metrics_latency(metrics, "wait", (const char *[]){"table", "", NULL}, context);
	til_metrics_counter(metrics, "pushes_total", (const char *[]){"table", "z", NULL}, 7);
}

static char *read_page(void)
{
	struct til_figures *figures;

	cr_assert_eq(til_figures_read(&self, &figures), 0, "%s", til_last_error());
	char *page = til_figures_prometheus(figures);

	til_figures_free(figures);
	return page;
}

static void note_figure(void *context, const char *key, uint64_t value)
{
	if (!strcmp(key, "pushes_total/table/z"))
		*(uint64_t *)context = value;
}

Test(inspect, figures_reach_prometheus_and_telemetry_with_labels_as_text)
{
	static const char *const expected[] = {
	        ("# TYPE tillite_pushes_total counter\n"
	         "tillite_pushes_total{table=\"a\\\"b\\\\c\\n\\\\xff\xc3\xa9\"} 18446744073709551615\n"
	         "tillite_pushes_total{table=\"z\"} 7\n"),
	        "tillite_fill_ratio 0.5\n",
	        "tillite_wait_seconds_bucket{table=\"\",le=\"5.12e-07\"} 0\n",
	        "tillite_wait_seconds_bucket{table=\"\",le=\"1.024e-06\"} 1\n",
	        "tillite_wait_seconds_bucket{table=\"\",le=\"2.048e-06\"} 2\n",
	        "tillite_wait_seconds_sum{table=\"\"} 0.000002048\n",
	};
	static struct til_histogram waits;
	uint64_t seen = 0;

	til_histogram_record(&waits, 1023);
	til_histogram_record(&waits, 1025);
	open_inspector("failure-dir");
	cr_assert_eq(inspector_add_source(inspector, report_some, &waits), 0);
	char *page = read_page();

	for (size_t i = 0; i < sizeof(expected) / sizeof(expected[0]); i++)
		cr_expect_not_null(strstr(page, expected[i]), "%s is missing from\n%s", expected[i], page);
	free(page);
	cr_expect(inspector_each_figure(inspector, note_figure, &seen) == 0 && seen == 7);

	inspector_remove_source(inspector, report_some, &waits);
	page = read_page();
	cr_expect_null(strstr(page, "pushes"), "a removed source never runs again");
	free(page);
}

Test(inspect, a_closed_process_is_gone)
{
	struct til_figures *figures;

	open_inspector("failure-dir");
	close_inspector();
	cr_expect_eq(til_figures_read(&self, &figures), -ESRCH);
	cr_expect_null(take_file(), "and it left no file");
}
