/**
 * @file Real stacks on a virtual switch, under a virtual clock that jumps to the next event.
 *
 * A run depends only on its options and seed. One thread uses a simulation. Misuse and lack of memory abort.
 */
#ifndef SIM_H
#define SIM_H

#include <tillite/cm.h>
#include <tillite/stack.h>

#define SIM_US UINT64_C(1000)
#define SIM_MS UINT64_C(1000000)
#define SIM_S UINT64_C(1000000000)
#define SIM_GBIT UINT64_C(1000000000)

struct sim;
/** One endpoint. Link 0 is its cable to the switch. */
struct sim_node;

/** A cable and the switch port at its end. Zero means the default for every member. */
struct sim_port_options {
	uint64_t bits_per_second; /**< 100 Gbit/s. A frame also pays for its preamble, FCS and gap. */
	uint64_t delay_ns;        /**< 2500, one way on this cable: a round trip through the switch takes four. */
	uint32_t mtu;             /**< 4200: what the stack is told. */
	uint32_t black_hole_mtu;  /**< Larger IP packets vanish on this cable, and nobody is told. */
	uint32_t buffer_bytes;    /**< The switch's queue toward the node, with tail drop. Default: unlimited. */
	uint32_t ecn_min_bytes;   /**< The chance of a mark rises from 0 at this queue length... Default: no marks. */
	uint32_t ecn_max_bytes;   /**< ...to 1 at this one. */
	/** Unless 0, each frame waits this long in a transmit ring, and only then is a registered payload read. */
	uint64_t ring_delay_ns;
};

/** Chances from 0 to 1, drawn once for each frame that enters the switch. */
struct sim_faults {
	double loss;
	double duplication;
	double reordering;
	double corruption;   /**< One bit flips in the IP packet of a RoCEv2 frame. */
	uint64_t reorder_ns; /**< The longest that a reordered frame is held. Default: 10 us. */
};

struct sim_options {
	uint64_t seed;
	bool ipv6;
	struct sim_faults faults;
	struct sim_port_options port; /**< For whatever a node's own options leave zero. */
};

/** Zero means the default for every member. */
struct sim_node_options {
	/** The size, seed and address (10.0.0.1 or fd00::1 upward) are filled in. Frames reach lcore 0 first. */
	struct til_stack_options stack;
	struct sim_port_options port;
	uint16_t vlan;
	uint64_t poll_ns; /**< The least time between polls, so that frames arrive and leave in bursts. */
};

struct sim *sim_create(const struct sim_options *options);
/** Also destroys the nodes' stacks. */
void sim_destroy(struct sim *sim);
uint64_t sim_now(const struct sim *sim);
/** The next number of the simulation's seeded sequence. */
uint64_t sim_random(struct sim *sim);

/* Nodes and links */

/** @p options may be NULL. */
struct sim_node *sim_add_node(struct sim *sim, const struct sim_node_options *options);
struct til_stack *sim_stack(const struct sim_node *node);
struct til_stack *sim_lcore(const struct sim_node *node, unsigned lcore);
const struct til_address *sim_address(const struct sim_node *node);
const uint8_t *sim_mac(const struct sim_node *node, unsigned link);

/** Give @p node one more cable to the switch; a @p bonded one shares link 0's MAC address. @return Its link. */
unsigned sim_add_shared_link(struct sim_node *node, bool bonded);
/** Join two nodes by a point-to-point link, which random faults spare. @return Its link at @p a. */
unsigned sim_add_direct_link(struct sim_node *a, struct sim_node *b);
/** Let the node's links that have a ring delay send from this memory without a copy. */
void sim_register_memory(struct sim_node *node, const void *address, size_t length);
void sim_deregister_memory(struct sim_node *node, const void *address);
/** Take a link down or up and tell the stacks on it. */
void sim_set_link(struct sim_node *node, unsigned link, bool up);
/** Lose every frame to and from @p node, and tell nobody. */
void sim_isolate(struct sim_node *node, bool isolated);
/** Lose every frame from @p from to @p to, which must be among the first 64 nodes, and none the other way. */
void sim_cut(struct sim_node *from, const struct sim_node *to, bool cut);
/** Whether neither an isolation nor a cut lies in the way. */
bool sim_reaches(const struct sim_node *from, const struct sim_node *to);
/** Never poll @p node again, as when its process has ended. It sends no more frames, even in its present poll. */
void sim_stop(struct sim_node *node);
/** Do not poll @p node for a while, as when its process is descheduled. Its frames wait. */
void sim_freeze(struct sim_node *node, uint64_t duration_ns);

/**
 * Runs in each poll of its node, after receiving and timers and before transmitting.
 * @return The time by which it wants another poll, or TIL_NEVER.
 */
typedef uint64_t sim_app_fn(void *context, uint64_t now_ns);
void sim_set_app(struct sim_node *node, sim_app_fn *app, void *context);
/** Poll @p node now. Needed only after giving it work, in mid-run, from outside its own poll. */
void sim_wake(struct sim_node *node);
/** Have it polled at @p at_ns or before. */
void sim_wake_by(struct sim_node *node, uint64_t at_ns);

/* Running. Each run begins by polling every node, so work may be posted between runs. */

typedef bool sim_predicate_fn(void *context);
/** Run until @p done, which is asked after each poll, or for @p limit_ns. @return Whether it came true. */
bool sim_run_until(struct sim *sim, sim_predicate_fn *done, void *context, uint64_t limit_ns);
void sim_run_for(struct sim *sim, uint64_t duration_ns);
/** Run until @p cq yields a completion, or for @p limit_ns. @return Whether it did. */
bool sim_run_until_completion(struct sim *sim, struct til_cq *cq, struct til_wc *wc, uint64_t limit_ns);

/** Two queue pairs to be joined by the connection manager. It must last as long as its ids do. */
struct sim_connection {
	struct sim_node *active_node, *passive_node;
	struct til_qp *active_qp, *passive_qp; /**< Both on lcore 0. */
	struct til_cm_options options;         /**< For both ends; the size is filled in. */
	/* Results */
	struct til_cm_id *active_id, *passive_id;
	unsigned established, ended; /**< How many ends have seen TIL_CM_ESTABLISHED, and any later event. */
	char diagnosis[TIL_ERROR_MAX];
};

/** Run until both ends are established. @return false, with a diagnosis, if they never are. */
bool sim_connect(struct sim_connection *connection);

/* Faults */

void sim_set_faults(struct sim *sim, const struct sim_faults *faults);
/** Bit n loses the nth RoCEv2 frame that @p from sends from now on. */
void sim_drop(struct sim_node *from, uint64_t mask);

/** A frame as it leaves a node. A filter may change the bytes, the length and the last two members. */
struct sim_frame {
	struct sim_node *from;
	unsigned link;
	uint8_t *data; /**< With room for TIL_MAX_FRAME bytes. */
	uint16_t length;
	uint8_t *ip;  /**< NULL unless it is IPv4 or IPv6. */
	uint8_t *bth; /**< NULL unless it is UDP, which here means RoCEv2; the next three members come from it. */
	uint8_t opcode;
	uint32_t dest_qp;
	uint32_t psn;
	uint64_t extra_delay_ns;
	unsigned extra_copies;
};

/** Sees every frame before any other fault does. @return false to lose it. */
typedef bool sim_filter_fn(void *context, struct sim_frame *frame);
void sim_set_filter(struct sim *sim, sim_filter_fn *filter, void *context);

struct sim_port_stats {
	uint64_t tx_frames, tx_bytes, rx_frames, rx_bytes;
	uint64_t lost; /**< Of those sent: to a mask, the filter, random loss or a black hole. */
	uint64_t tail_drops, longest_queue_bytes; /**< In the switch's queue toward the node. */
	uint64_t changed_in_ring;                 /**< Frames whose payload changed before it was read. */
};

const struct sim_port_stats *sim_port_stats(const struct sim_node *node, unsigned link);

/* Seeds */

/**
 * Loop over the seeds 1 to @p runs. SIM_RUNS and SIM_FIRST_SEED in the environment change the range, and SIM_SEED
 * picks one. If the process crashes or ends inside the loop, as on a failed cr_assert(), it prints the seed.
 * Do not leave the loop with break or return.
 */
#define SIM_FOR_EACH_SEED(seed, runs) for (uint64_t seed = sim_first_seed(runs); (seed); (seed) = sim_next_seed())
uint64_t sim_first_seed(uint64_t runs);
uint64_t sim_next_seed(void);

#endif
