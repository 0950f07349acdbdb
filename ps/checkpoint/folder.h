/* The names under a job's checkpoint-dir. A checkpoint is built, and later removed, under a name that ends .partial. */
#ifndef PS_FOLDER_H
#define PS_FOLDER_H

#include "file.h"

#define PS_MANIFEST_NAME "manifest.json"

enum ps_folder_state {
	PS_FOLDER_WHOLE,
	PS_FOLDER_PARTIAL
};

int ps_folder_path(char path[PATH_MAX], const char *dir, uint64_t number, enum ps_folder_state state);
int ps_shard_path(char path[PATH_MAX], const char *folder, uint32_t shard);
/* Give a partial checkpoint its lasting name, then remove all but the newest @keep and their chains. */
int ps_folder_publish(const char *dir, uint64_t number, unsigned keep);

#endif
