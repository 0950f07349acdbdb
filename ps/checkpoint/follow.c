#include "follow.h"

#include "manifest.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

/* The cause may pass, as a lack of memory does. So a skipped checkpoint is tried again, twice as late each time. */
#define FIRST_RETRY_NS UINT64_C(10000000000)

struct ps_skipped_checkpoint {
	struct ps_skipped_checkpoint *next;
	struct ps_checkpoint_identity identity;
	uint64_t delay_ns;
	uint64_t retry_ns;
	bool is_logged;
	char why[TIL_ERROR_MAX];
};

/* Returns 0 if the checkpoint has gone. */
static uint64_t take_fingerprint(const char *dir, uint64_t number)
{
	char path[PATH_MAX];
	DIR *folder = ps_folder_path(path, dir, number, PS_FOLDER_WHOLE) ? NULL : opendir(path);
	uint64_t sum = 0;

	if (!folder)
		return errno != ENOENT;
	for (const struct dirent *entry; (entry = readdir(folder));) {
		struct stat file;

		if (*entry->d_name == '.' || fstatat(dirfd(folder), entry->d_name, &file, 0))
			continue;

		int64_t facts[] = {file.st_size, file.st_mode, file.st_mtim.tv_sec, file.st_mtim.tv_nsec};

		sum += XXH3_64bits(facts, sizeof(facts));
	}
	closedir(folder);
	return sum | 1;
}

static struct ps_skipped_checkpoint *find_skipped(const struct ps_follower *follower, uint64_t number)
{
	struct ps_skipped_checkpoint *skipped = follower->skipped;

	while (skipped && skipped->identity.number != number)
		skipped = skipped->next;
	return skipped;
}

void ps_follower_skip(struct ps_follower *follower, const char *why)
{
	struct ps_skipped_checkpoint *skipped = find_skipped(follower, follower->offered.number);

	if (!skipped) {
		if (!(skipped = calloc(1, sizeof(*skipped))))
			return;
		skipped->next = follower->skipped;
		follower->skipped = skipped;
	}
	skipped->delay_ns =
	        skipped->identity.fingerprint == follower->offered.fingerprint ? 2 * skipped->delay_ns : FIRST_RETRY_NS;
	skipped->retry_ns = til_clock_ns() + skipped->delay_ns;
	skipped->identity = follower->offered;
	skipped->is_logged &= !strcmp(skipped->why, why);
	snprintf(skipped->why, sizeof(skipped->why), "%s", why);
}

/* Only a checkpoint that has stayed as it was is reported. Any other was being removed, or copied in. */
static bool is_skipped(struct ps_follower *follower, struct ps_checkpoint_identity identity)
{
	struct ps_skipped_checkpoint *skipped = find_skipped(follower, identity.number);

	if (!skipped || skipped->identity.fingerprint != identity.fingerprint)
		return false;
	if (!skipped->is_logged) {
		til_log(TIL_LOG_WARNING, "skipping checkpoint %" PRIu64 ": %s", identity.number, skipped->why);
		follower->skipped_total++;
	}
	skipped->is_logged = true;
	return til_clock_ns() < skipped->retry_ns;
}

static void forget_skipped(struct ps_follower *follower, uint64_t up_to)
{
	for (struct ps_skipped_checkpoint **link = &follower->skipped, *skipped; (skipped = *link);) {
		if (skipped->identity.number > up_to) {
			link = &skipped->next;
		} else {
			*link = skipped->next;
			free(skipped);
		}
	}
}

static int describe(const char *dir, uint64_t number, struct ps_checkpoint_summary *summary)
{
	struct til_ps_saved *saved;
	int status = ps_checkpoint_open(dir, number, NULL, &saved);

	if (status)
		return status;
	status = ps_saved_verify_headers(saved);
	if (!status && !(summary->tables = calloc(saved->info.table_count + 1, sizeof(*summary->tables))))
		status = ps_fail_memory();
	if (!status) {
		summary->number = number;
		summary->step = saved->info.step;
		for (uint32_t i = 0; i < saved->info.table_count; i++)
			if (!ps_spec_is_counters(&saved->tables[i].spec))
				summary->tables[summary->table_count++] = saved->tables[i].spec;
	}
	til_ps_saved_close(saved);
	return status;
}

static bool offer(struct ps_follower *follower, const char *dir, uint64_t number, struct ps_checkpoint_summary *summary)
{
	struct ps_checkpoint_identity identity = {number, take_fingerprint(dir, number)};

	if (!identity.fingerprint || !memcmp(&identity, &follower->served, sizeof(identity)) ||
	    is_skipped(follower, identity))
		return false;
	follower->offered = identity;
	if (!describe(dir, number, summary))
		return true;
	ps_follower_skip(follower, til_last_error());
	is_skipped(follower, (struct ps_checkpoint_identity){number, take_fingerprint(dir, number)});
	return false;
}

static int refuse_one_checkpoint(const char *dir)
{
	char path[PATH_MAX];
	struct stat file;

	if (ps_path_format(path, "%s/" PS_MANIFEST_NAME, dir) || stat(path, &file))
		return 0;
	return til_fail(-EINVAL, "%s is one checkpoint; set checkpoint-dir to the folder that holds it", dir);
}

int ps_follower_look(struct ps_follower *follower, const char *dir, struct ps_checkpoint_summary *summary)
{
	uint64_t *numbers;
	size_t count;
	int status = til_ps_saved_list(dir, &numbers, &count);

	*summary = (struct ps_checkpoint_summary){0};
	if (status)
		return status == -ENOENT ? 0 : status;
	if (count)
		forget_skipped(follower, numbers[0] - 1);
	else
		status = refuse_one_checkpoint(dir);
	while (!status && count--) {
		uint64_t number = numbers[count];

		status = offer(follower, dir, number, summary);
		/* An older one is served only once a user has moved the served one away. */
		if (number == follower->served.number)
			break;
	}
	free(numbers);
	return status;
}

void ps_follower_accept(struct ps_follower *follower)
{
	follower->served = follower->offered;
	forget_skipped(follower, follower->served.number);
}

void ps_follower_free(struct ps_follower *follower)
{
	forget_skipped(follower, UINT64_MAX);
}
