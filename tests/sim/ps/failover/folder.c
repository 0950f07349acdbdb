#include "trial.h"

#include <ftw.h>
#include <stdlib.h>

struct folder make_folder(void)
{
	struct folder folder;

	snprintf(folder.path, sizeof(folder.path), "%s/tillite-sim-XXXXXX",
	         getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
	cr_assert(mkdtemp(folder.path), "%s: %s", folder.path, strerror(errno));
	return folder;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
	(void)status, (void)kind, (void)walk;
	return remove(path);
}

void remove_folder(const struct folder *folder)
{
	cr_assert_eq(nftw(folder->path, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0, "%s", strerror(errno));
}
