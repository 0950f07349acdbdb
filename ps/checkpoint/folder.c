#include "folder.h"

#include "manifest.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <tillite/ps_checkpoint_files.h>
#include <unistd.h>

#define LOCK_NAME ".lock"
/* How long a job waits for the lock, since the job before it may be just exiting. */
#define LOCK_WAIT_NS UINT64_C(2000000000)
#define PREFIX "checkpoint-"
#define NAME_FORMAT PREFIX "%06" PRIu64 "%s"

static const char *const suffixes[] = {[PS_FOLDER_WHOLE] = "", [PS_FOLDER_PARTIAL] = ".partial"};

int ps_folder_path(char path[PATH_MAX], const char *dir, uint64_t number, enum ps_folder_state state)
{
	size_t length = strlen(dir);

	return ps_path_format(path, "%s%s" NAME_FORMAT, dir, length && dir[length - 1] == '/' ? "" : "/", number,
	                      suffixes[state]);
}

int ps_shard_path(char path[PATH_MAX], const char *folder, uint32_t shard)
{
	return ps_path_format(path, "%s/shard-%04" PRIu32 ".safetensors", folder, shard);
}

/* The number in a name that is spelled exactly as we would, or 0. */
static uint64_t number_in(const char *name, enum ps_folder_state state)
{
	char spelled[64];

	if (strncmp(name, PREFIX, strlen(PREFIX)) != 0)
		return 0;

	uint64_t number = strtoull(name + strlen(PREFIX), NULL, 10);

	snprintf(spelled, sizeof(spelled), NAME_FORMAT, number, suffixes[state]);
	return number < INT64_MAX && !strcmp(name, spelled) ? number : 0;
}

static int ascending(const void *left, const void *right)
{
	uint64_t one = *(const uint64_t *)left, other = *(const uint64_t *)right;

	return (one > other) - (one < other);
}

static int list(const char *dir, enum ps_folder_state state, uint64_t **numbers, size_t *count)
{
	struct dirent **entries;
	int entry_count = scandir(dir, &entries, NULL, NULL);

	*count = 0;
	*numbers = NULL;
	if (entry_count < 0)
		return ps_fail_errno("read the folder", dir);
	*numbers = calloc((size_t)entry_count + 1, sizeof(**numbers));
	for (int i = 0; i < entry_count; i++) {
		uint64_t number = number_in(entries[i]->d_name, state);

		if (*numbers && number)
			(*numbers)[(*count)++] = number;
		free(entries[i]);
	}
	free(entries);
	if (!*numbers)
		return ps_fail_memory();
	qsort(*numbers, *count, sizeof(**numbers), ascending);
	return 0;
}

int til_ps_saved_list(const char *dir, uint64_t **numbers, size_t *count)
{
	return list(dir, PS_FOLDER_WHOLE, numbers, count);
}

/* Only our own files go: anything that a user put there stays, and its folder with it. A link is not followed. */
void ps_checkpoint_empty(const char *dir, uint64_t number)
{
	char path[PATH_MAX];
	struct stat status;

	if (ps_folder_path(path, dir, number, PS_FOLDER_PARTIAL) || lstat(path, &status) || !S_ISDIR(status.st_mode))
		return;

	DIR *folder = opendir(path);

	if (!folder)
		return;
	for (const struct dirent *entry; (entry = readdir(folder));)
		if (!strcmp(entry->d_name, PS_MANIFEST_NAME) ||
		    !fnmatch("shard-+([0-9]).safetensors", entry->d_name, FNM_EXTMATCH) ||
		    !fnmatch("worker-+([0-9]).state", entry->d_name, FNM_EXTMATCH))
			unlinkat(dirfd(folder), entry->d_name, 0);
	closedir(folder);
}

void ps_checkpoint_discard(const char *dir, uint64_t number)
{
	char path[PATH_MAX];

	ps_checkpoint_empty(dir, number);
	if (!ps_folder_path(path, dir, number, PS_FOLDER_PARTIAL))
		remove(path);
}

static int make_folders(const char *dir)
{
	char path[PATH_MAX];
	int status = ps_path_format(path, "%s/", dir);

	for (char *slash = path; !status && (slash = strchr(slash + 1, '/'));) {
		*slash = 0;
		if (access(path, F_OK) && mkdir(path, 0777) && errno != EEXIST)
			status = ps_fail_errno("make the folder", path);
		*slash = '/';
	}
	return status;
}

/* The lock file names its holder, for the message that refuses another job. */
static int take_lock(int fd, const char *dir)
{
	char holder[HOST_NAME_MAX + 32] = "", host[HOST_NAME_MAX + 1] = "";

	for (uint64_t deadline_ns = til_clock_ns() + LOCK_WAIT_NS; flock(fd, LOCK_EX | LOCK_NB); usleep(20000)) {
		if (errno != EWOULDBLOCK) {
			til_log(TIL_LOG_WARNING, "cannot lock %s: %s; make sure that no other job uses it", dir,
			        strerror(errno));
			break;
		}
		if (til_clock_ns() >= deadline_ns)
			return til_fail(-EBUSY,
			                "%s is in use by another job (%s); end that job, or choose another folder", dir,
			                read(fd, holder, sizeof(holder) - 1) > 0 ? holder : "unknown");
	}
	gethostname(host, sizeof(host) - 1);
	if (ftruncate(fd, 0) || dprintf(fd, "pid %d on %s", getpid(), host) < 0)
		return ps_fail_errno("write to", dir);
	return 0;
}

int ps_checkpoint_lock(const char *dir)
{
	char path[PATH_MAX];
	int status = make_folders(dir);

	if (status || (status = ps_path_format(path, "%s/" LOCK_NAME, dir)))
		return status;
	int fd = eaccess(dir, W_OK) ? -1 : open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);

	if (fd < 0)
		return ps_fail_errno("write to", dir);
	status = take_lock(fd, dir);
	if (status)
		close(fd);
	return status ? status : fd;
}

/* The lock is released explicitly, since a process that is being started may still have a copy of the descriptor. */
void ps_checkpoint_unlock(int fd)
{
	flock(fd, LOCK_UN);
	close(fd);
}

int ps_checkpoint_check_shared(const char *dir)
{
	char path[PATH_MAX];

	if (ps_path_format(path, "%s/" LOCK_NAME, dir))
		return -ENAMETOOLONG;
	if (eaccess(path, F_OK))
		return til_fail(-errno,
		                "%s is not the folder that the scheduler sees; every server must see the same "
		                "checkpoint-dir, on a shared file system",
		                dir);
	return eaccess(dir, W_OK) ? ps_fail_errno("write to", dir) : 0;
}

static int find_newest_whole(const char *dir, uint64_t *number)
{
	uint64_t *numbers;
	size_t count;
	int status = list(dir, PS_FOLDER_WHOLE, &numbers, &count);

	*number = count ? numbers[count - 1] : 0;
	free(numbers);
	return status;
}

/*
 * An unfinished checkpoint's number is passed over, since a server that was dropped may wake and go on writing there.
 * Its folder is the only record of that number, so it goes only once a folder with a higher one exists.
 */
int ps_checkpoint_prepare(const char *dir, uint64_t *number)
{
	char path[PATH_MAX];
	uint64_t highest = 0, *unfinished = NULL;
	size_t count = 0;
	int status = make_folders(dir);

	if (!status)
		status = find_newest_whole(dir, &highest);
	if (!status)
		status = list(dir, PS_FOLDER_PARTIAL, &unfinished, &count);
	for (size_t i = 0; i < count; i++) {
		ps_checkpoint_empty(dir, unfinished[i]);
		highest = til_max(highest, unfinished[i]);
	}
	if (!status)
		status = ps_folder_path(path, dir, highest + 1, PS_FOLDER_PARTIAL);
	if (!status && mkdir(path, 0777))
		status = ps_fail_errno("make the folder", path);
	for (size_t i = 0; !status && i < count; i++)
		ps_checkpoint_discard(dir, unfinished[i]);
	free(unfinished);
	*number = highest + 1;
	return status;
}

static int change_state(const char *dir, uint64_t number, enum ps_folder_state from, enum ps_folder_state to)
{
	char old_path[PATH_MAX], new_path[PATH_MAX];

	if (ps_folder_path(old_path, dir, number, from) || ps_folder_path(new_path, dir, number, to))
		return -ENAMETOOLONG;
	return rename(old_path, new_path) ? ps_fail_errno("rename", old_path) : ps_sync_folder(dir);
}

/* Lower @number to that of the full checkpoint which it builds on. One that is damaged needs no other. */
static int find_chain_start(const char *dir, uint64_t *number)
{
	struct til_ps_saved *saved = NULL;
	int status = til_ps_saved_open(dir, *number, &saved);

	for (const struct til_ps_saved *link = saved; link && link->parent; link = link->parent)
		*number = link->parent_number;
	til_ps_saved_close(saved);
	return status == -EBADMSG || status == -ENOTSUP ? 0 : status;
}

/*
 * The new checkpoint is safe by now, so trouble here is only worth a warning. A delta's parent is the checkpoint just
 * before it, so the oldest that is kept has the chain that reaches back furthest, and the newer ones go first.
 */
static void prune(const char *dir, unsigned keep)
{
	uint64_t *numbers;
	size_t count;
	int status = list(dir, PS_FOLDER_WHOLE, &numbers, &count);
	size_t old = count - til_min(count, keep);
	uint64_t needed = old ? numbers[old] : 0;

	if (old)
		status = find_chain_start(dir, &needed);
	while (!status && old--) {
		if (numbers[old] >= needed)
			continue;
		status = change_state(dir, numbers[old], PS_FOLDER_WHOLE, PS_FOLDER_PARTIAL);
		ps_checkpoint_discard(dir, numbers[old]);
	}
	if (status)
		til_log(TIL_LOG_WARNING, "old checkpoints remain: %s", til_last_error());
	free(numbers);
}

int ps_folder_publish(const char *dir, uint64_t number, unsigned keep)
{
	int status = change_state(dir, number, PS_FOLDER_PARTIAL, PS_FOLDER_WHOLE);

	if (!status && keep)
		prune(dir, keep);
	return status;
}
