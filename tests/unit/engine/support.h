#ifndef TILLITE_TESTS_ENGINE_SUPPORT_H
#define TILLITE_TESTS_ENGINE_SUPPORT_H

#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>
#include <tillite/raw.h>

#define SECOND_NS UINT64_C(1000000000)
#define PATIENCE_NS (20 * SECOND_NS)

/* Repeat @p step until @p condition holds, and fail the test if it never does. */
#define UNTIL(condition, step)                                                                                         \
	for (uint64_t give_up = til_clock_ns() + PATIENCE_NS; !(condition); (void)(step))                              \
		if (til_clock_ns() > give_up)                                                                          \
	cr_assert_fail("waited in vain for %s", #condition)

#define EXPECT_ERROR_HAS(text) cr_expect(strstr(til_last_error(), text), "\"%s\" lacks \"%s\"", til_last_error(), text)

/* From names and values in turn, ended by NULL. Once a sysfs is staged, it is the root. */
struct til_settings *settings_with(const char *const *pairs);
int try_open(unsigned lcores, const char *const *pairs, struct til_engine **engine);
struct til_engine *open_engine(unsigned lcores, const char *const *pairs);
#define SETTINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

void reach(struct til_engine *from, struct til_engine *to);
unsigned link_to(struct til_lcore *lcore, struct til_engine *peer);
/* A frame of @p length bytes that all depend on @p number. @return Whether the link had room. */
bool send_numbered(struct til_lcore *lcore, unsigned link, unsigned peer_lcore, uint32_t number, uint16_t length);
/* Check every byte, and give the number. */
uint32_t number_of(const struct til_frame *frame);
unsigned count_local_links(const struct til_engine *engine);
/* Send a UDP frame to the engine's own address by its first link, which must loop it back. */
void expect_raw_frame_to_come_back(struct til_engine *engine);
unsigned count_open_files(void);

/* A staged sysfs. Write a file in it, with the folders above. */
void stage(const char *path, const char *text);
void stage_link(const char *path, const char *target);
/* An interface on a PCI function, with its link up. */
void stage_nic(const char *name, const char *pci_address, const char *driver, int numa_node);
void unstage(void);

#endif
