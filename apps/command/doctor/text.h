/* Short-lived strings, formatted or read from small files, that nobody has to free. */
#ifndef TILLITE_COMMAND_TEXT_H
#define TILLITE_COMMAND_TEXT_H

#include <tillite/host.h>

/* These results last for the next few calls, which is enough to use them as arguments. */
const char *text_of(const char *format, ...) TIL_PRINTF(1, 2);
/* A file's text without the last newline, or NULL. */
const char *read_text(const char *path);
/* @p word as a shell would need it. */
const char *shell_word(const char *word);

/* Without the port. */
const char *ip_text(const struct til_address *address);

/* The number in a file, or -1. */
long long read_number(const char *path);

#endif
