/**
 * @file Settings: one table behind flags, TILLITE_* variables, the INI file, --help and the reference page.
 *
 * The setting "checkpoint-dir" is the flag --checkpoint-dir, the variable TILLITE_CHECKPOINT_DIR and an INI key.
 * They win in that order, over the default.
 */
#ifndef TILLITE_SETTINGS_H
#define TILLITE_SETTINGS_H

#include <stdio.h>
#include <tillite/base.h>

TIL_BEGIN_DECLS

struct til_settings;

/**
 * Read the environment and the INI file, and take the settings' flags out of @p argv, leaving the rest in order.
 * Scanning stops at "--". A library passes NULL for both.
 *
 * @retval -EINVAL A setting is unknown or out of range; the error gives its place and the nearest valid name.
 */
TIL_API int til_settings_load(int *argc, char **argv, struct til_settings **settings);
TIL_API int til_settings_copy(const struct til_settings *from, struct til_settings **settings);
TIL_API void til_settings_free(struct til_settings *settings);

/** Check and set a value, as a flag would. An empty one, or NULL, brings back the default. */
TIL_API int til_settings_set(struct til_settings *settings, const char *name, const char *value);
/** Whether anything but the default gave the value. */
TIL_API bool til_settings_given(const struct til_settings *settings, const char *name);
/** Where the value came from, for messages: "--mtu", "TILLITE_MTU", "site.ini:3" or "the default". */
TIL_API const char *til_settings_place(const struct til_settings *settings, const char *name);
/** The value as text; a choice in its listed spelling; "" if there is none. */
TIL_API const char *til_settings_text(const struct til_settings *settings, const char *name);
/** An integer; a size in bytes; a duration in nanoseconds; a switch as 0 or 1; a choice's index; 0 if none. */
TIL_API int64_t til_settings_number(const struct til_settings *settings, const char *name);
/** Put every given value into the environment, for child processes. */
TIL_API int til_settings_export(const struct til_settings *settings);
/** Describe the flags, for --help. */
TIL_API void til_settings_print_help(FILE *out);
/**
 * Refuse @p flag, which neither the settings nor the program know, suggesting the nearest valid one.
 * @param own_flags The program's own long flags, as "epochs" or "--epochs", ended by NULL. May be NULL.
 * @return -EINVAL, with the message in til_last_error().
 */
TIL_API int til_settings_unknown_flag(const char *flag, const char *const *own_flags);

/** Read "250ms", "1.5s", "10m" or "2h" as nanoseconds, as settings are read. A bare number is seconds. */
TIL_API int til_parse_duration(const char *text, int64_t *nanoseconds);
/** Read "4096", "64K", "1.5GiB" and the like as bytes. Every multiple is a power of 1024. */
TIL_API int til_parse_size(const char *text, int64_t *bytes);

TIL_END_DECLS

#endif
