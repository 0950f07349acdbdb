/* What a job's processes share: a private folder, the scheduler's port, a token and the environment. */
#include "run/run.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	OPEN_FOLDERS = 8
};

#define FOLDER_PATTERN "tillite-run-??????"
#define JOB_SETTINGS "job.ini"

static const char *choose_parent(const struct til_settings *settings)
{
	static const char *const variables[] = {"XDG_RUNTIME_DIR", "TMPDIR"};

	if (til_settings_given(settings, "runtime-dir"))
		return til_settings_text(settings, "runtime-dir");
	for (size_t i = 0; i < 2; i++) {
		const char *folder = getenv(variables[i]);

		if (folder && *folder == '/' && !access(folder, W_OK | X_OK))
			return folder;
	}
	return "/tmp";
}

static void marker_path(const struct workspace *workspace, const char *marker, char path[PATH_MAX])
{
	snprintf(path, PATH_MAX, "%s/marks/%s", workspace->folder, marker);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	(void)status, (void)kind;
	if (place->level)
		remove(path);
	return 0;
}

static void empty_folder(const char *folder)
{
	nftw(folder, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* Returns a descriptor that holds the lock, or -1. */
static int lock_own_folder(const char *folder, int how)
{
	int fd = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	struct stat status;

	if (fd < 0 || (!fstat(fd, &status) && status.st_uid == geteuid() && !flock(fd, how)))
		return fd;
	close(fd);
	return -1;
}

/*
 * Remove the folders of launchers that were killed. A launcher locks its folder before it creates "marks" there, so one
 * that has "marks" and no lock is abandoned.
 */
static void remove_abandoned_folders(const char *parent)
{
	DIR *entries = opendir(parent);
	char path[PATH_MAX];

	for (const struct dirent *entry; entries && (entry = readdir(entries));) {
		if (fnmatch(FOLDER_PATTERN, entry->d_name, 0))
			continue;
		snprintf(path, sizeof(path), "%s/%s", parent, entry->d_name);
		int lock = lock_own_folder(path, LOCK_EX | LOCK_NB);

		if (lock < 0)
			continue;
		if (!faccessat(lock, "marks", F_OK, 0)) {
			empty_folder(path);
			rmdir(path);
		}
		close(lock);
	}
	if (entries)
		closedir(entries);
}

static int make_folder(struct job *job, struct workspace *workspace)
{
	const char *parent = choose_parent(job->settings);
	char path[PATH_MAX];

	mkdir(parent, 0700);
	remove_abandoned_folders(parent);
	snprintf(path, sizeof(path), "%s/tillite-run-XXXXXX", parent);
	if (!mkdtemp(path) || !realpath(path, workspace->folder)) {
		*workspace->folder = '\0';
		return til_fail(-errno, "cannot make a folder in %s: %s; choose another place with --runtime-dir",
		                parent, strerror(errno));
	}
	workspace->lock = lock_own_folder(workspace->folder, LOCK_EX);
	return til_settings_set(job->settings, "runtime-dir", workspace->folder);
}

static int hold_port(int *holder, char port[8])
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	socklen_t size = sizeof(address);
	int on = 1;

	/* Set SO_REUSEADDR only after bind(). Before, the kernel might pick a port that another job has reserved. */
	*holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (*holder < 0 || bind(*holder, (struct sockaddr *)&address, size) ||
	    setsockopt(*holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) ||
	    getsockname(*holder, (struct sockaddr *)&address, &size))
		return til_fail(-errno, "cannot get a port on 127.0.0.1: %s; is the loopback interface up?",
		                strerror(errno));
	snprintf(port, 8, "%u", ntohs(address.sin_port));
	return 0;
}

static int set_unless_given(struct til_settings *settings, const char *name, const char *value)
{
	return til_settings_given(settings, name) ? 0 : til_settings_set(settings, name, value);
}

static int choose_settings(struct job *job, const struct workspace *workspace)
{
	unsigned long long secret[2];
	char token[40], scheduler[32], workers[16], servers[16];
	int status;

	if (getrandom(secret, sizeof(secret), 0) != sizeof(secret))
		return til_fail(-errno, "cannot get random numbers: %s", strerror(errno));
	snprintf(token, sizeof(token), "%016llx%016llx", secret[0], secret[1]);
	snprintf(scheduler, sizeof(scheduler), "127.0.0.1:%s", workspace->scheduler_port);
	snprintf(workers, sizeof(workers), "%d", job->workers);
	snprintf(servers, sizeof(servers), "%d", job->servers);
	if ((status = set_unless_given(job->settings, "token", token)) ||
	    (status = set_unless_given(job->settings, "scheduler", scheduler)) ||
	    (status =
	             til_settings_set(job->settings, "scheduler-process", has_scheduler_process(job) ? "on" : "off")) ||
	    (status = til_settings_set(job->settings, "workers", workers)))
		return status;
	return til_settings_set(job->settings, "servers", servers);
}

/* For `tillite drain`, and for a server that is added by hand. The folder is private, so it may hold the token. */
static int write_job_settings(const struct til_settings *settings, const struct workspace *workspace)
{
	static const char *const names[] = {"scheduler", "token",  "replicas", "workers",
	                                    "servers",   "lcores", "profile",  "interface"};
	char path[PATH_MAX + sizeof(JOB_SETTINGS)];

	snprintf(path, sizeof(path), "%s/" JOB_SETTINGS, workspace->folder);
	FILE *file = fopen(path, "we");

	for (size_t i = 0; file && i < sizeof(names) / sizeof(names[0]); i++) {
		const char *value = til_settings_text(settings, names[i]);
		char quote = strchr(value, '"') ? '\'' : '"';

		if (til_settings_given(settings, names[i]))
			fprintf(file, "%s = %c%s%c\n", names[i], quote, value, quote);
	}
	if (!file || fclose(file))
		return til_fail(-errno, "cannot write %s: %s; choose another place with --runtime-dir", path,
		                strerror(errno));
	til_log(TIL_LOG_INFO, "to add a server to this job: tillite-server --config %s", path);
	return 0;
}

/* A launcher holds the lock on its folder for as long as it runs. */
static bool is_own_running_job(const char *folder)
{
	int fd = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	struct stat status;
	bool is_running = fd >= 0 && !fstat(fd, &status) && status.st_uid == geteuid() &&
	                  !faccessat(fd, JOB_SETTINGS, R_OK, 0) && flock(fd, LOCK_SH | LOCK_NB);

	if (fd >= 0)
		close(fd);
	return is_running;
}

int workspace_find_job_settings(const struct til_settings *settings, char path[PATH_MAX])
{
	const char *parent = choose_parent(settings);
	DIR *entries = opendir(parent);
	char folder[PATH_MAX - sizeof(JOB_SETTINGS)];
	int found = 0;

	for (const struct dirent *entry; entries && (entry = readdir(entries));) {
		snprintf(folder, sizeof(folder), "%s/%s", parent, entry->d_name);
		if (fnmatch(FOLDER_PATTERN, entry->d_name, 0) || !is_own_running_job(folder))
			continue;
		snprintf(path, PATH_MAX, "%s/" JOB_SETTINGS, folder);
		found++;
	}
	if (entries)
		closedir(entries);
	if (found > 1)
		return til_fail(-EINVAL,
		                "`tillite run` has %d jobs with replicas here; choose one by the file that it named "
		                "at its start, as in --config %s",
		                found, path);
	return found;
}

static void export_for_ps_lite(const struct til_settings *settings)
{
	const char *address = til_settings_text(settings, "scheduler"), *colon = strrchr(address, ':');
	int bracket = *address == '[';
	char host[256];

	snprintf(host, sizeof(host), "%.*s", (int)(colon - address) - 2 * bracket, address + bracket);
	setenv("DMLC_PS_ROOT_URI", host, true);
	setenv("DMLC_PS_ROOT_PORT", colon + 1, true);
	setenv("DMLC_NUM_WORKER", til_settings_text(settings, "workers"), true);
	setenv("DMLC_NUM_SERVER", til_settings_text(settings, "servers"), true);
}

/* So that a PyTorch script can make its process group, as under torchrun. */
static void export_for_torch(const struct til_settings *settings, const struct workspace *workspace)
{
	unsetenv("DMLC_ROLE");
	setenv("MASTER_ADDR", "127.0.0.1", true);
	setenv("MASTER_PORT", workspace->torch_port, true);
	setenv("WORLD_SIZE", til_settings_text(settings, "workers"), true);
	setenv("LOCAL_WORLD_SIZE", til_settings_text(settings, "workers"), true);
}

int workspace_open(struct job *job, struct workspace *workspace)
{
	int status;

	*workspace = (struct workspace){.lock = -1, .port_holders = {-1, -1}};
	if ((status = make_folder(job, workspace)) ||
	    (status = hold_port(&workspace->port_holders[0], workspace->scheduler_port)) ||
	    (status = hold_port(&workspace->port_holders[1], workspace->torch_port)) ||
	    (status = choose_settings(job, workspace)) || (status = til_settings_export(job->settings)))
		return status;
	if (job->replicated && (status = write_job_settings(job->settings, workspace)))
		return status;
	if (job->ps_lite)
		export_for_ps_lite(job->settings);
	else
		export_for_torch(job->settings, workspace);
	return 0;
}

void workspace_clear(const struct workspace *workspace)
{
	char path[PATH_MAX];

	marker_path(workspace, "", path);
	empty_folder(path);
	mkdir(path, 0700);
	marker_path(workspace, "requests", path);
	mkfifo(path, 0600);
}

static bool request(const struct workspace *workspace, int32_t what)
{
	char path[PATH_MAX];

	marker_path(workspace, "requests", path);
	int fd = open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
	bool asked = fd >= 0 && write(fd, &what, sizeof(what)) > 0;

	if (fd >= 0)
		close(fd);
	return asked;
}

bool workspace_request_stop(const struct workspace *workspace)
{
	return request(workspace, -1);
}

void workspace_give_up_on(const struct workspace *workspace, int rank)
{
	request(workspace, rank);
}

void workspace_close(struct workspace *workspace)
{
	for (int i = 0; i < 2; i++)
		if (workspace->port_holders[i] >= 0)
			close(workspace->port_holders[i]);
	if (*workspace->folder) {
		empty_folder(workspace->folder);
		rmdir(workspace->folder);
	}
	if (workspace->lock >= 0)
		close(workspace->lock);
}

bool workspace_has_marker(const struct workspace *workspace, const char *marker)
{
	char path[PATH_MAX];

	marker_path(workspace, marker, path);
	return !access(path, F_OK);
}

void workspace_clear_marker(const struct workspace *workspace, const char *marker)
{
	char path[PATH_MAX];

	marker_path(workspace, marker, path);
	unlink(path);
}
