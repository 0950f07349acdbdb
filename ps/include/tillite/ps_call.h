/**
 * @file Custom logic: a worker calls a numbered service on a server, and a handler there answers.
 *
 * A message is a few parts of any size. Calls from one worker to one server arrive in order within a priority.
 * Calls that come before their service has a handler wait for it.
 * A job with replicas has no backup of a handler's state, so it refuses til_ps_call() and til_ps_handle().
 */
#ifndef TILLITE_PS_CALL_H
#define TILLITE_PS_CALL_H

#include <tillite/ps.h>

#define TIL_PS_MAX_PARTS 4
#define TIL_PS_MAX_SERVICES 256

TIL_BEGIN_DECLS

struct til_ps_part {
	void *data;
	size_t bytes;
};

/** Parts that are not used are empty. Those that the library allocates are aligned to 16 bytes. */
struct til_ps_message {
	struct til_ps_part parts[TIL_PS_MAX_PARTS];
};

/* The worker's side */

/**
 * Call @p service on server @p server. It starts a request, as til_ps_start() does. The memory that @p message points
 * to must stay valid until the request ends; the struct itself is copied.
 *
 * @param reply Receives the answer, and must stay valid until the request ends. NULL discards the answer. Each part of
 * the answer is stored in the buffer given here if that is large enough, and otherwise in new memory that the caller
 * must free(). Each `bytes` is set to the part's size. If the request fails, there is nothing to free.
 */
TIL_API int til_ps_call(struct til_ps *ps, int server, unsigned service, const struct til_ps_message *message,
                        struct til_ps_message *reply, const struct til_ps_how *how, struct til_ps_request **request);

/* The server's side */

/** A call that has arrived. A handler may change the bytes of the parts, but not this struct. */
struct til_ps_incoming {
	int worker;
	int priority; /**< 1 if urgent, else 0. */
	struct til_ps_message message;
};

typedef void til_ps_handler_fn(void *context, struct til_ps_incoming *call);

enum til_ps_handler_kind {
	TIL_PS_IN_LOOP,   /**< Runs to completion in the poll loop. It must not block. */
	TIL_PS_ON_THREAD, /**< Runs on the server's one handler thread, a call at a time. It may block. */
};

/** Set a service's handler, once. It must pass each call to til_ps_reply() or til_ps_refuse(), now or later. */
TIL_API int til_ps_handle(struct til_ps *ps, unsigned service, enum til_ps_handler_kind kind,
                          til_ps_handler_fn *handler, void *context);
/** How many more calls of @p service have arrived and wait for the handler thread. */
TIL_API size_t til_ps_calls_waiting(struct til_ps *ps, unsigned service);
/**
 * Answer a call, from any thread. @p call is invalid afterwards. @p reply may be NULL, and may point into the call's
 * own message.
 * @param sent Called when the reply's memory is no longer needed, which may be at once. The only library function that
 * it may call is til_ps_incoming_release(). If NULL, the reply is copied.
 */
TIL_API int til_ps_reply(struct til_ps_incoming *call, const struct til_ps_message *reply, void (*sent)(void *context),
                         void *context);
/** Fail the call with -EREMOTEIO and @p reason. @p call is invalid afterwards. */
TIL_API int til_ps_refuse(struct til_ps_incoming *call, const char *reason);
/** Keep the call's message valid after the answer, until til_ps_incoming_release(), even past til_ps_close(). */
TIL_API void til_ps_incoming_retain(struct til_ps_incoming *call);
TIL_API void til_ps_incoming_release(struct til_ps_incoming *call);

TIL_END_DECLS

#endif
