#include "harness/unprivileged.h"

#include <errno.h>
#include <grp.h>
#include <linux/securebits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <tillite/base.h>
#include <unistd.h>

#define NOBODY 65534

/* Noted in the harness, because in a user namespace an ordinary user looks like root. */
static bool started_as_root;

int unprivileged_give(const char *path)
{
	started_as_root = !geteuid();
	if (started_as_root && chown(path, NOBODY, NOBODY))
		return til_fail(-errno, "cannot give %s to the user nobody: %s", path, strerror(errno));
	return 0;
}

/* The tree is the build folder or the installation's prefix: two levels above the program. */
static bool mount_tree(const char *folder, char **program)
{
	const char *within = memrchr(*program, '/', strrchr(*program, '/') - *program);
	char tree[4096], place[128];

	if (!within)
		return true;
	snprintf(tree, sizeof(tree), "%.*s/", (int)(within - *program), *program);
	snprintf(place, sizeof(place), "%s/tree", folder);
	mkdir(place, 0755);
	return !mount(tree, place, NULL, MS_BIND | MS_REC, NULL) && asprintf(program, "%s%s", place, within) > 0;
}

static bool become_nobody(const char *folder, char **program)
{
	/* access() goes by the real user, so it answers for nobody while this process can still mount. */
	return !setgroups(0, NULL) && !setgid(NOBODY) && !setresuid(NOBODY, 0, 0) &&
	       (!access(*program, X_OK) || mount_tree(folder, program)) && !setuid(NOBODY);
}

int unprivileged_become(const char *folder, char **program)
{
	/* With SECBIT_NOROOT, the root of a user namespace loses its capabilities at exec, as other users do. */
	if (started_as_root ? !become_nobody(folder, program) : prctl(PR_SET_SECUREBITS, SECBIT_NOROOT))
		return til_fail(-errno, "cannot give up privileges: %s", strerror(errno));
	setenv("HOME", folder, 1);
	return 0;
}
