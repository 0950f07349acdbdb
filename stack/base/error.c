#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <tillite/base.h>

static _Thread_local char last_error[TIL_ERROR_MAX];

const char *til_last_error(void)
{
	return last_error;
}

int til_fail(int code, const char *format, ...)
{
	char message[TIL_ERROR_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	/* Any call that opens a descriptor can meet this limit, and the cure is always the same. */
	bool lacks_cure = code == -EMFILE && !strstr(message, "ulimit -n");

	snprintf(last_error, sizeof(last_error), "%s%s", message, lacks_cure ? "; raise `ulimit -n`" : "");
	return code;
}

int til_blame_address_space(int code, size_t bytes)
{
	pthread_attr_t defaults;
	struct rlimit limit;

	if (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY)
		return code;
	if (!bytes && !pthread_attr_init(&defaults)) {
		pthread_attr_getstacksize(&defaults, &bytes);
		pthread_attr_destroy(&defaults);
	}
	return til_fail(
	        code,
	        "%s; it needs at least %zu MiB more address space, and the limit is %zu MiB in all: raise ulimit -v",
	        last_error, (bytes + (1 << 20) - 1) >> 20, (size_t)(limit.rlim_cur >> 20));
}

int til_options_copy(void *known, size_t known_size, const void *given, const char *struct_name)
{
	enum {
		LARGEST_OPTIONS = 4096
	};
	size_t size;

	memset(known, 0, known_size);
	if (!given)
		return 0;
	memcpy(&size, given, sizeof(size));
	if (size < sizeof(size) || size > LARGEST_OPTIONS)
		return til_fail(-EINVAL, "struct %s has size %zu; set its .size to sizeof(struct %s)", struct_name,
		                size, struct_name);
	for (size_t at = known_size; at < size; at++)
		if (((const char *)given)[at])
			return til_fail(-EINVAL, "struct %s sets a member that tillite %s lacks; upgrade the library",
			                struct_name, til_version());
	memcpy(known, given, size < known_size ? size : known_size);
	return 0;
}
