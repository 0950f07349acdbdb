#include "support.h"
#include "engine/engine.h"

#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static char staged_root[64];

struct til_settings *settings_with(const char *const *pairs)
{
	struct til_settings *settings;

	cr_assert_eq(til_settings_load(NULL, NULL, &settings), 0, "%s", til_last_error());
	til_log_set_level(TIL_LOG_WARNING);
	til_settings_set(settings, "failure-dir", "none");
	if (*staged_root)
		til_settings_set(settings, "sysfs-root", staged_root);
	for (; pairs && *pairs; pairs += 2)
		cr_assert_eq(til_settings_set(settings, pairs[0], pairs[1]), 0, "%s", til_last_error());
	return settings;
}

int try_open(unsigned lcores, const char *const *pairs, struct til_engine **engine)
{
	struct til_settings *settings = settings_with(pairs);
	struct til_engine_options options = {.size = sizeof(options), .settings = settings, .lcores = lcores};
	int status = til_engine_open(&options, engine);

	til_settings_free(settings);
	return status;
}

struct til_engine *open_engine(unsigned lcores, const char *const *pairs)
{
	struct til_engine *engine;

	cr_assert_eq(try_open(lcores, pairs, &engine), 0, "%s", til_last_error());
	return engine;
}

void reach(struct til_engine *from, struct til_engine *to)
{
	struct til_address address;

	cr_assert_eq(til_engine_reach(from, til_engine_card(to), PATIENCE_NS, &address), 0, "%s", til_last_error());
}

unsigned link_to(struct til_lcore *lcore, struct til_engine *peer)
{
	int link;

	UNTIL((link = til_raw_link(lcore, til_engine_address(peer))) >= 0, usleep(100));
	return (unsigned)link;
}

bool send_numbered(struct til_lcore *lcore, unsigned link, unsigned peer_lcore, uint32_t number, uint16_t length)
{
	struct til_frame frame;

	if (!til_raw_claim(lcore, link, &frame, 1))
		return false;
	memset(frame.data, (uint8_t)number, length);
	memcpy(frame.data, &number, sizeof(number));
	frame.length = length;
	frame.owner = (uint16_t)peer_lcore;
	til_raw_send(lcore, link, &frame, 1);
	return true;
}

uint32_t number_of(const struct til_frame *frame)
{
	uint32_t number;

	memcpy(&number, frame->data, sizeof(number));
	for (unsigned at = sizeof(number); at < frame->length; at++)
		if (frame->data[at] != (uint8_t)number)
			cr_assert_fail("byte %u of frame %u is wrong", at, number);
	return number;
}

unsigned count_local_links(const struct til_engine *engine)
{
	return (unsigned)__builtin_popcountll(engine_local_port(engine)->links_up);
}

void expect_raw_frame_to_come_back(struct til_engine *engine)
{
	const struct til_address *address = til_engine_address(engine);
	uint8_t sent[102] = {[6] = 0x02, [12] = 0x08, [14] = 0x45, [17] = 88,   [22] = 64,
	                     [23] = 17,  [39] = 68,   [70] = 0xcd, [101] = 0xab};
	struct til_lcore *lcore = til_engine_lcore(engine, 0);
	size_t kept_from = engine->ports.ports[0]->link_options.sockets ? 42 : 0;
	struct til_frame frame;

	memcpy(sent, engine->ports.ports[0]->link_options.mac, 6);
	memcpy(sent + 30, address->ip + 12, 4);
	sent[36] = (uint8_t)(address->udp_port >> 8);
	sent[37] = (uint8_t)address->udp_port;
	cr_assert_eq(til_raw_link(lcore, NULL), 0);
	cr_assert_eq(til_raw_claim(lcore, 0, &frame, 1), 1);
	memcpy(frame.data, sent, frame.length = sizeof(sent));
	til_raw_send(lcore, 0, &frame, 1);
	UNTIL(til_raw_receive(lcore, &frame, 1), usleep(100));
	cr_expect(frame.length == sizeof(sent) &&
	          !memcmp(frame.data + kept_from, sent + kept_from, sizeof(sent) - kept_from));
}

unsigned count_open_files(void)
{
	DIR *folder = opendir("/proc/self/fd");
	unsigned count = 0;

	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

static void make_place(const char *path, char full[PATH_MAX])
{
	if (!*staged_root)
		cr_assert(mkdtemp(strcpy(staged_root, "/tmp/tillite-sysfs-XXXXXX")));
	snprintf(full, PATH_MAX, "%s/%s", staged_root, path);
	for (char *slash = full + strlen(staged_root); (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = '\0';
		mkdir(full, 0700);
	}
}

/* By renaming, since the engine's control thread may be reading. */
void stage(const char *path, const char *text)
{
	char full[PATH_MAX], draft[PATH_MAX];

	make_place(path, full);
	make_place("draft", draft);

	FILE *file = fopen(draft, "w");

	cr_assert(file);
	fprintf(file, "%s\n", text);
	fclose(file);
	cr_assert_eq(rename(draft, full), 0);
}

void stage_link(const char *path, const char *target)
{
	char full[PATH_MAX], full_target[PATH_MAX];

	make_place(target, full_target);
	mkdir(full_target, 0700);
	make_place(path, full);
	cr_assert_eq(symlink(full_target, full), 0);
}

static const char *joined(char path[PATH_MAX], const char *folder, const char *name, const char *file)
{
	snprintf(path, PATH_MAX, "%s/%s%s", folder, name, file);
	return path;
}

void stage_nic(const char *name, const char *pci_address, const char *driver, int numa_node)
{
	char path[PATH_MAX], target[PATH_MAX], node[16];

	snprintf(node, sizeof(node), "%d", numa_node);
	stage(joined(path, "class/net", name, "/address"), "0c:42:a1:00:00:01");
	stage(joined(path, "class/net", name, "/mtu"), "9000");
	stage(joined(path, "class/net", name, "/operstate"), "up");
	stage(joined(path, "class/net", name, "/speed"), "100000");
	stage_link(joined(path, "class/net", name, "/device"), joined(target, "devices/pci", pci_address, ""));
	stage_link(joined(path, "class/net", name, "/device/driver"), joined(target, "bus/pci/drivers", driver, ""));
	stage(joined(path, "class/net", name, "/device/numa_node"), node);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
	(void)status, (void)type, (void)place;
	return remove(path);
}

void unstage(void)
{
	if (*staged_root)
		nftw(staged_root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}
