/**
 * @file The engine: an endpoint with its ports, and a poll loop (an lcore) for each core, each with a stack of its own.
 *
 * The caller owns the threads. One thread at a time may drive an lcore, like this:
 *
 *     struct til_idle idle = {0};
 *     while (running) {
 *             unsigned work = til_lcore_receive(lcore) + my_work() + til_lcore_transmit(lcore);
 *             til_lcore_idle(lcore, &idle, work, TIL_NEVER);
 *     }
 */
#ifndef TILLITE_ENGINE_H
#define TILLITE_ENGINE_H

#include <tillite/address.h>
#include <tillite/settings.h>

/** The size of the longest text that til_engine_card() returns, with its terminator. */
#define TIL_CARD_MAX 256

TIL_BEGIN_DECLS

struct til_engine;
struct til_lcore;
struct til_stack;

struct til_engine_options {
	size_t size;                         /**< sizeof(struct til_engine_options). */
	const struct til_settings *settings; /**< Copied. NULL reads the environment. */
	const char *name;                    /**< For captures and `tillite top`, as "worker-3". */
	unsigned lcores;                     /**< Default 1. */
	unsigned busy_threads_on_host;       /**< Of the whole job, to choose the idle policy. 0 if unknown. */
	/**
	 * Behave as one of the processes that use a host's RDMA device. The engine has one lcore, and the address
	 * that til_host_shared_interface() gives, whatever its profile.
	 *
	 * A peer whose UDP port is given as 0 is then found by its address and its queue-pair number or service, with
	 * no til_engine_reach(). An unset or loopback address means this host. As on hardware, a peer that is absent
	 * or has exited is reported only when something is sent to it. Two tillite ends agree on extensions by
	 * themselves, so leave til_qp_attributes.extensions at 0.
	 */
	bool shares_address;
	int metrics_socket; /**< From til_metrics_server_close(), in place of `metrics-listen`. Duplicated. 0 for none.
	                     */
};

/**
 * Open the profile's ports. Several engines may be open at once. DPDK is loaded and started only for the `mlx5` and
 * `custom` profiles, and for `telemetry`.
 *
 * @retval -ENODEV        No such interface, or it is not what the profile drives.
 * @retval -ENETDOWN      No interface has a carrier.
 * @retval -EADDRNOTAVAIL Neither the settings nor the interface give an address.
 * @retval -EADDRINUSE    Another host has the address, or other processes the UDP port or all 64 slots.
 * @retval -EPERM         A capability is missing.
 * @retval -ENOMEM        Hugepages or a memory limit fall short.
 * @retval -ENOTSUP       DPDK is needed, but is not installed, or tillite was built without it.
 * @retval -EBUSY         The NIC's own RoCE engine takes the UDP port.
 */
TIL_API int til_engine_open(const struct til_engine_options *options, struct til_engine **engine);
/** No thread may be driving an lcore. Destroys the stacks. Returns in bounded time whatever the peers do. */
TIL_API void til_engine_close(struct til_engine *engine);
TIL_API struct til_lcore *til_engine_lcore(struct til_engine *engine, unsigned index);
TIL_API const struct til_address *til_engine_address(const struct til_engine *engine);
/** How much payload from other hosts can wait, unread, for one lcore. 0 if the port does not say. */
TIL_API uint64_t til_engine_receive_bytes(const struct til_engine *engine);
/** How many frames from other hosts can wait, unread, for one lcore. 0 if there is no network, or bytes count. */
TIL_API uint32_t til_engine_ring_depth(const struct til_engine *engine);

/**
 * The engine's locator: one line of text that tells another engine how to reach this one. It starts with the endpoint's
 * address, which a space ends. For a peer that is not tillite, give til_engine_reach() its address alone.
 * With the setting `token` it also holds a key, with which a process of another user on this host gets a `local`
 * link. Show it only to the job's members.
 */
TIL_API const char *til_engine_card(const struct til_engine *engine);
/**
 * Make the endpoint that @p locator describes reachable, and give its address for til_cm_connect(). On the same host
 * this makes a `local` link, unless there is one; both ends may ask at once. Any thread; it needs no lcore to be driven
 * meanwhile. A stack learns of the link in its lcore's next til_lcore_receive(), so call that before til_cm_connect().
 * Call it again for a peer that has restarted. For a peer on another host it checks only the route.
 *
 * @retval -ETIMEDOUT    The endpoint is on this host and did not answer within @p timeout_ns, as when it is stopped.
 * @retval -ECONNREFUSED The endpoint was on this host and is gone.
 * @retval -EACCES       It belongs to another user on this host, and its locator has no key.
 * @retval -ENETUNREACH  No route leads there.
 * @retval -EXDEV        The route leaves by another interface than this engine's.
 * @retval -EADDRINUSE   An endpoint on another host has this one's address.
 */
TIL_API int til_engine_reach(struct til_engine *engine, const char *locator, uint64_t timeout_ns,
                             struct til_address *address);

/**
 * Let a port that can, which today is mlx5, send from this memory without a copy; any other ignores the call. It pins
 * the pages and is slow, so it suits a few large, lasting buffers. After a failure the memory is sent all the same.
 *
 * If the device may still be reading pages that were deregistered at this address, the call succeeds, and the memory
 * is copied until the device has finished with them.
 *
 * @retval -EACCES The memory is read-only.
 * @retval -EBUSY  Part of it is registered already.
 * @retval -ENOSPC Too many regions are registered.
 * @retval -ENOMEM It cannot be pinned.
 */
TIL_API int til_engine_register_memory(struct til_engine *engine, const void *address, size_t length);
/** Whether the engine has such a port. */
TIL_API bool til_engine_has_zero_copy(const struct til_engine *engine);
/** Call it before freeing the memory, once no work request names it. */
TIL_API void til_engine_deregister_memory(struct til_engine *engine, const void *address);

TIL_API struct til_stack *til_lcore_stack(struct til_lcore *lcore);
/**
 * Give the lcore a core of its own, from `cores` or else a free isolated one near the NIC, and pin the calling thread
 * to it. Does nothing if there is none. For a thread that only drives the lcore: by default it then never sleeps.
 */
TIL_API int til_lcore_pin(struct til_lcore *lcore);
/** The NUMA node for the lcore's memory, or -1. */
TIL_API int til_lcore_numa_node(const struct til_lcore *lcore);
/** Whether the idle policy only ever spins. til_lcore_pin() may change that. */
TIL_API bool til_lcore_is_dedicated(const struct til_lcore *lcore);

/** Read the clock, receive a burst from each port, run the protocol and the timers. @return How many frames came. */
TIL_API unsigned til_lcore_receive(struct til_lcore *lcore);
/** Transmit a burst on each port that has frames waiting. @return How many frames left. */
TIL_API unsigned til_lcore_transmit(struct til_lcore *lcore);
/**
 * Optional, after each pass and before til_lcore_idle(): count the pass, and the gap before it, in the lcore's metrics.
 * It reads the clock only if there was @p work.
 */
TIL_API void til_lcore_end_pass(struct til_lcore *lcore, unsigned work);
/** When the latest til_lcore_receive() began, in nanoseconds. */
TIL_API uint64_t til_lcore_now(const struct til_lcore *lcore);

/** One thread's progress through the idle policy. Start it at zero. */
struct til_idle {
	uint64_t state[4];
};

/**
 * Call after each pass with the work that it did. With none, it spins, then yields, then sleeps until a frame, a
 * timer, til_lcore_wake() or @p until_ns. Safe while another thread drives the lcore, so call it with no lock held.
 * Before it sleeps it returns once, so that the caller's next pass can find work that came in the meantime.
 * With or without work, it may lend the core to a background thread for about 0.1 ms: see tillite/background.h.
 */
TIL_API void til_lcore_idle(struct til_lcore *lcore, struct til_idle *idle, unsigned work, uint64_t until_ns);
/**
 * Call after a pass without work, to skip the spinning and yielding whatever the policy. Like til_lcore_idle(), it
 * returns once at first for a last pass. On a port that cannot wake a thread it sleeps a millisecond at most.
 */
TIL_API void til_lcore_sleep(struct til_lcore *lcore, uint64_t until_ns);
/** End the lcore's current or next sleep. Any thread; no system call unless a thread is asleep. */
TIL_API void til_lcore_wake(struct til_lcore *lcore);

TIL_END_DECLS

#endif
