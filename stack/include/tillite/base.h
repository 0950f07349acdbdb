/** @file What every part of tillite shares: symbol export, error messages, the log and the clock. */
#ifndef TILLITE_BASE_H
#define TILLITE_BASE_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TIL_BEGIN_DECLS extern "C" {
#define TIL_END_DECLS }
#else
#define TIL_BEGIN_DECLS
#define TIL_END_DECLS
#endif

#define TIL_API __attribute__((visibility("default")))
#define TIL_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

/** The longest error message, with its terminator. */
#define TIL_ERROR_MAX 512
/** A time that never comes. */
#define TIL_NEVER UINT64_MAX

TIL_BEGIN_DECLS

/** The release, as "MAJOR.MINOR.PATCH". */
TIL_API const char *til_version(void);

/**
 * Why this thread's latest call failed: the cause and, where there is one, the cure.
 * Calls fail with a negative errno. The text lasts until the thread's next failure.
 */
TIL_API const char *til_last_error(void);

/** Set this thread's error message and return @p code, a negative errno. An argument may be til_last_error(). */
TIL_API int til_fail(int code, const char *format, ...) TIL_PRINTF(2, 3) __attribute__((cold));
/**
 * If the process's address space is limited, add the need, the limit and the cure to this thread's last error.
 * @p bytes were refused; 0 stands for a thread's stack. @return @p code.
 */
TIL_API int til_blame_address_space(int code, size_t bytes) __attribute__((cold));

enum til_log_level {
	TIL_LOG_ERROR,
	TIL_LOG_WARNING,
	TIL_LOG_INFO,
	TIL_LOG_DEBUG
};

/**
 * Write one line to standard error, unless @p level is finer than the configured one.
 *
 * A warning that is repeated within a minute is only counted. The count is written with the first warning after that
 * minute, or when the process exits.
 */
TIL_API void til_log(enum til_log_level level, const char *format, ...) TIL_PRINTF(2, 3) __attribute__((cold));
TIL_API void til_log_set_level(enum til_log_level level);
/** Name this process in its log lines, as "worker 3". */
TIL_API void til_log_set_name(const char *name);

/** The monotonic clock, in nanoseconds. */
TIL_API uint64_t til_clock_ns(void);

/**
 * Start a thread that takes no signal. @p name has at most 15 bytes.
 *
 * @retval -ENOMEM The system refuses it. Never -EAGAIN, which to tillite's callers means "try again".
 */
TIL_API int til_thread_start(pthread_t *thread, const char *name, void *(*run)(void *context), void *context);

/**
 * Occupy whichever of descriptors 0 to 2 is closed, so that no socket or file gets that number and with it the log's
 * lines. Reads and writes there still fail with EBADF, and a program that is executed finds them closed. Opening an
 * engine or a job calls this.
 */
TIL_API void til_reserve_standard_descriptors(void);

static inline uint64_t til_min(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t til_max(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

/**
 * Copy a caller's options, whose first member is their own size, into the library's struct of @p known_size bytes.
 * Members that the caller's header lacked become zero; NULL gives all zeros.
 *
 * @retval -EINVAL The size is unset, or a member that this release does not know is set.
 */
TIL_API int til_options_copy(void *known, size_t known_size, const void *given, const char *struct_name);

TIL_END_DECLS

#endif
