#include "doctor/actions.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	MOST_WORDS = 16,
	TOOL_TIMEOUT_MS = 300000
};

json_t *action_of(const char *const *words)
{
	json_t *action = json_array();

	for (; *words; words++)
		json_array_append_new(action, json_string_nocheck(*words));
	return action;
}

static const char *word(const json_t *action, size_t index)
{
	const char *text = json_string_value(json_array_get(action, index));

	return text ? text : "";
}

static bool is(const json_t *action, const char *verb)
{
	return !strcmp(word(action, 0), verb);
}

const char *machine_path(const struct machine *machine, const char *path)
{
	if (!strncmp(path, "/sys/", strlen("/sys/")))
		return text_of("%s%s", machine->sysfs, path + strlen("/sys"));
	return text_of("%s%s", machine->root, path);
}

/* PATH is not searched, so that with a sysfs in another root the real host's tools never run. */
const char *find_tool(const struct machine *machine, const char *name)
{
	static const char *const folders[] = {"usr/local/sbin", "usr/local/bin", "usr/sbin", "usr/bin", "sbin", "bin"};

	for (size_t i = 0; i < sizeof(folders) / sizeof(folders[0]); i++) {
		const char *path = text_of("%s/%s/%s", machine->root, folders[i], name);

		if (access(path, X_OK) == 0)
			return path;
	}
	return NULL;
}

const char *action_text(const struct machine *machine, const json_t *action)
{
	const char *path = shell_word(machine_path(machine, word(action, 1))), *command = word(action, 1);

	if (is(action, "write") || is(action, "poke"))
		return text_of("echo %s > %s", shell_word(word(action, 2)), path);
	if (is(action, "create"))
		return text_of("cat > %s <<'END'\n%s\nEND", path, word(action, 2));
	if (is(action, "remove"))
		return text_of("rm %s", path);
	for (size_t i = 2; i < json_array_size(action); i++)
		command = text_of("%s %s", command, shell_word(word(action, i)));
	return command;
}

static int fail_on(const char *what, const char *path)
{
	return til_fail(-errno, "cannot %s %s: %s%s", what, path, strerror(errno),
	                errno == EACCES || errno == EPERM ? "; run it with sudo" : "");
}

static int write_line(const char *path, const char *text, int flags)
{
	int fd = open(path, O_WRONLY | O_TRUNC | O_CLOEXEC | flags, 0644);

	if (fd < 0)
		return fail_on("write", path);
	int error = dprintf(fd, "%s\n", text) < 0 || ((flags & O_CREAT) && fsync(fd) != 0) ? fail_on("write", path) : 0;

	close(fd);
	return error;
}

static int create_file(const char *path, const char *text)
{
	char draft[PATH_MAX];

	snprintf(draft, sizeof(draft), "%s.new", path);
	for (char *slash = strchr(draft + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
		*slash = '\0';
		if (mkdir(draft, 0755) != 0 && errno != EEXIST)
			return fail_on("make", draft);
		*slash = '/';
	}
	int error = write_line(draft, text, O_CREAT);

	if (!error && rename(draft, path) != 0)
		error = fail_on("write", path);
	if (error)
		unlink(draft);
	return error;
}

/* Read a tool's output and keep its start. @return false if it timed out. */
static bool read_output(int fd, char *output, size_t room)
{
	char chunk[1024];

	while (poll(&(struct pollfd){fd, POLLIN}, 1, TOOL_TIMEOUT_MS) > 0) {
		ssize_t got = read(fd, chunk, sizeof(chunk));
		size_t used = strlen(output);

		if (got <= 0)
			return true;
		snprintf(output + used, room - used, "%.*s", (int)got, chunk);
	}
	return false;
}

static int spawn_tool(const char *tool, const json_t *action, int output_fd, pid_t *pid)
{
	char *arguments[MOST_WORDS + 1] = {NULL};
	posix_spawn_file_actions_t redirections;

	for (size_t i = 1; i < json_array_size(action) && i <= MOST_WORDS; i++)
		arguments[i - 1] = (char *)word(action, i);
	posix_spawn_file_actions_init(&redirections);
	posix_spawn_file_actions_adddup2(&redirections, output_fd, STDOUT_FILENO);
	posix_spawn_file_actions_adddup2(&redirections, output_fd, STDERR_FILENO);
	errno = posix_spawn(pid, tool, &redirections, NULL, arguments, environ);
	int error = errno ? fail_on("run", tool) : 0;

	posix_spawn_file_actions_destroy(&redirections);
	return error;
}

static int run_tool(const struct machine *machine, const json_t *action, const char **output)
{
	const char *tool = find_tool(machine, word(action, 1));
	char printed[4096] = "";
	int ends[2], status = 0;
	pid_t pid;

	if (!tool)
		return til_fail(-ENOEXEC, "%s is not installed", word(action, 1));
	if (pipe2(ends, O_CLOEXEC) != 0)
		return fail_on("run", tool);
	int error = spawn_tool(tool, action, ends[1], &pid);

	close(ends[1]);
	if (!error) {
		if (!read_output(ends[0], printed, sizeof(printed)))
			kill(pid, SIGKILL);
		waitpid(pid, &status, 0);
	}
	close(ends[0]);
	if (output)
		*output = text_of("%s", printed);
	if (status)
		return til_fail(-ECANCELED, "`%s` failed: %.*s", action_text(machine, action),
		                (int)strcspn(printed, "\n"), printed);
	return error;
}

int action_perform(const struct machine *machine, const json_t *action, const char **output)
{
	const char *path = machine_path(machine, word(action, 1));

	if (is(action, "write"))
		return write_line(path, word(action, 2), 0);
	if (is(action, "poke")) {
		int error = write_line(path, word(action, 2), 0);

		return error == -EACCES || error == -EROFS ? error : 0;
	}
	if (is(action, "create"))
		return create_file(path, word(action, 2));
	if (is(action, "remove"))
		return unlink(path) == 0 || errno == ENOENT ? 0 : fail_on("remove", path);
	if (is(action, "run"))
		return run_tool(machine, action, output);
	return til_fail(-EINVAL, "\"%s\" is not an action that this release knows", word(action, 0));
}
