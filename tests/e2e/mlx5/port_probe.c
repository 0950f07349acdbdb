/*
 * Uses an engine's port without a job, for tests on the software device. It runs until it is ended.
 *
 * usage: port-probe SCENARIO [--SETTING VALUE...]
 */
#include "../../support/must.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tillite/raw.h>
#include <unistd.h>

enum {
	SOURCE_PORT_AT = 34,
	UDP_PAYLOAD_AT = 42,
	HEADERS = 54,
	PAYLOAD = 4096,
	REGION = 1 << 20
};

static struct til_engine *engine;
static struct til_lcore *first;
static unsigned lcores;

/* A frame of a local EtherType for an address that nobody has. @p payload may be NULL. */
static void send_frame(uint16_t source_port, const void *payload)
{
	static const uint8_t ethernet[] = {2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 0x88, 0xb5};
	struct til_frame frame;

	while (!til_raw_claim(first, 0, &frame, 1))
		usleep(100);
	memset(frame.data, 0, HEADERS + 4);
	memcpy(frame.data, ethernet, sizeof(ethernet));
	frame.data[SOURCE_PORT_AT] = (uint8_t)(source_port >> 8);
	frame.data[SOURCE_PORT_AT + 1] = (uint8_t)source_port;
	frame.length = HEADERS;
	frame.external = payload;
	frame.external_length = payload ? PAYLOAD : 0;
	til_raw_send(first, 0, &frame, 1);
}

static void *map_region(void *at, int protection)
{
	void *memory = mmap(at, REGION, protection, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);

	must(memory == MAP_FAILED ? til_fail(-errno, "mmap: %s", strerror(errno)) : 0);
	return memory;
}

/* Run the stacks. Only the first lcore can wake the thread. */
static void serve(void)
{
	struct til_idle idle = {0};

	for (;;) {
		unsigned work = 0;

		for (unsigned index = 0; index < lcores; index++) {
			work += til_lcore_receive(til_engine_lcore(engine, index));
			work += til_lcore_transmit(til_engine_lcore(engine, index));
		}
		til_lcore_idle(first, &idle, work, TIL_NEVER);
	}
}

/* Print the first byte of each UDP payload, asking for one, two and three frames in turn. */
static void receive_few(void)
{
	for (unsigned turn = 0;; turn++) {
		struct til_frame frames[3];
		unsigned wanted = 1 + turn % 3, count = til_raw_receive(first, frames, wanted);

		must(count > wanted ? til_fail(-1, "%u frames came for %u", count, wanted) : 0);
		for (unsigned i = 0; i < count; i++)
			printf("frame %u\n", frames[i].data[UDP_PAYLOAD_AT]);
		usleep(1000);
	}
}

/* Send three frames from a region, put new pages in its place, and go on sending from those. */
static void register_again(void)
{
	void *memory = map_region(NULL, PROT_READ | PROT_WRITE);

	must(til_engine_register_memory(engine, memory, REGION));
	for (int i = 0; i < 3; i++)
		send_frame(0, memory);
	til_engine_deregister_memory(engine, memory);
	must(til_engine_register_memory(engine, map_region(memory, PROT_READ | PROT_WRITE), REGION));
	for (puts("registered again");; usleep(200))
		send_frame(0, memory);
}

static void register_read_only(void)
{
	int status = til_engine_register_memory(engine, map_region(NULL, PROT_READ), REGION);

	printf("%s: %s\n", strerror(-status), til_last_error());
	pause();
}

/* Connections to two lcores of a peer send 300 and 100 frames. */
static void send_on_two_connections(void)
{
	for (int i = 0; i < 400; i++)
		send_frame(i % 4 ? 0xc000 : 0xc001, NULL);
	for (;; usleep(1000))
		til_raw_receive(first, NULL, 0);
}

static const struct {
	const char *name;
	void (*run)(void);
} scenarios[] = {
        {"serve", serve},
        {"receive-few", receive_few},
        {"register-again", register_again},
        {"register-read-only", register_read_only},
        {"send-on-two-connections", send_on_two_connections},
};

int main(int argc, char **argv)
{
	struct til_settings *settings;

	setvbuf(stdout, NULL, _IOLBF, 0);
	must(til_settings_load(&argc, argv, &settings));
	lcores = (unsigned)til_settings_number(settings, "lcores");

	struct til_engine_options options = {
	        .size = sizeof(options), .settings = settings, .name = "probe", .lcores = lcores};

	must(til_engine_open(&options, &engine));
	first = til_engine_lcore(engine, 0);
	puts("ready");
	for (size_t i = 0; argc == 2 && i < sizeof(scenarios) / sizeof(*scenarios); i++)
		if (!strcmp(argv[1], scenarios[i].name))
			scenarios[i].run();
	return EXIT_FAILURE;
}
