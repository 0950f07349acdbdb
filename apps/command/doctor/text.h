/* Short-lived strings, formatted or read from small files, that nobody has to free. */
#ifndef TILLITE_COMMAND_TEXT_H
#define TILLITE_COMMAND_TEXT_H

#include <tillite/host.h>

/* Results live in a ring of static buffers: they are safe to pass as arguments, but not to keep. */
const char *text_of(const char *format, ...) TIL_PRINTF(1, 2);
/* A file's text without the last newline, or NULL. */
const char *read_text(const char *path);
/* @p word, quoted for a shell if it needs that. */
const char *shell_word(const char *word);

/* The address as text, without the port. */
const char *ip_text(const struct til_address *address);

/* The number in a file, or -1. */
long long read_number(const char *path);

#endif
