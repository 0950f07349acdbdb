/*
 * A trial: a simulated job with replicas whose workers run some exercises side by side, and check every answer.
 * The tests disturb it at a chosen frame, and then ask whether it came to the right end.
 */
#ifndef TESTS_SIM_PS_TRIAL_H
#define TESTS_SIM_PS_TRIAL_H

#include "../requests.h"

enum {
	MOST_WORKERS = 3,
	MOST_EXERCISES = 32,
	MOST_DEPTH = 12
};

struct lane;

/* One request of a lane, to the shards or to the scheduler. */
struct flight {
	struct lane *lane;
	uint32_t step;
	struct til_ps_request *request; /* NULL if it is @control. */
	struct ps_control_request control;
	bool blocks; /* The library has only a call that waits for it, so the lane starts nothing meanwhile. */
	uint64_t *ids;
	void *values;
	void *result;        /* @values, if it is in place. */
	void *room;          /* For a result that is not. */
	size_t result_bytes; /* What goes into the lane's digest. */
	struct til_ps_part tensor;
	uint32_t finished_before[MOST_WORKERS + 1]; /* Each worker's finished steps when it began. */
};

enum exercise_flags {
	ONE_WORKER = 1,      /* Only worker 0 runs it. */
	GUESTS_TOO = 2,      /* A trial's guest is a reader, or a worker that joins later. */
	REPEATABLE = 4,      /* Its results, and its table at the end, are those of an undisturbed job, bit for bit. */
	OUTLIVES_LEAVER = 8, /* The others go on when a worker leaves... */
	OUTLIVES_DEATH = 16, /* ...or dies. */
	NEEDS_DISK = 32,
};

struct exercise {
	const char *name;
	void (*start)(struct flight *flight);
	void (*check)(struct flight *flight); /* Of one that has succeeded. May be NULL. */
	void (*verify)(struct lane *first);   /* Once every lane has finished. May be NULL. */
	unsigned flags;
	uint32_t items; /* For each shard: a dense table's elements, or a request's ids. */
	uint32_t depth; /* Requests in flight, if not 1. */
	int refusal;    /* An error that is a result like any other. */
	/* It has a table if this has a row_length. A `length` of 1 makes it dense. `memory_limit` is for each shard. */
	struct til_ps_table_options table;
};

/* One process's run of one exercise. */
struct lane {
	struct trial *trial;
	const struct exercise *exercise;
	struct lane *workers; /* The workers' lanes of this exercise, by rank. The guest's follows them. */
	struct sim_process *process;
	uint32_t rank;
	size_t items; /* Over all shards. */
	struct ps_table_spec spec;
	struct til_ps_table *table;
	bool is_reader, is_opening;
	uint32_t steps, started, finished, refusals;
	uint64_t resume_ns;
	uint64_t digest;
	int64_t *model; /* The exercise's own, to free(). */
	struct flight flights[MOST_DEPTH];
};

struct trial_options {
	struct sim_job_options job; /* At most one reader. */
	uint32_t exercises;         /* A bit for each. */
	uint32_t steps;
	uint64_t pace_ns; /* Now and then a lane rests for up to this long. */
	bool has_leaver;  /* The last worker leaves halfway. */
};

/* What faults.c is to do later. */
struct action {
	void (*run)(struct trial *trial, const struct action *action);
	struct sim_process *from, *to;
	uint32_t rank;
	uint64_t at_ns;
};

struct trial {
	struct trial_options options;
	struct sim_job *job;
	uint32_t shards;
	struct lane lanes[MOST_EXERCISES][MOST_WORKERS + 1];
	char error[TIL_ERROR_MAX]; /* The first that a request has ended with. Every lane then stops. */
	char story[4096];          /* What was done to the job, for the message of a test that fails. */

	/* Frames and control messages are counted, and each is shown to @on_frame, which may disturb the job. */
	uint64_t frames;
	void (*on_frame)(struct trial *trial);
	void *context;

	struct sim_node *operator_node;
	struct action actions[16];
	uint32_t action_count;
};

#define trial_assert(trial, holds, format, ...)                                                                        \
	do {                                                                                                           \
		if (!(holds))                                                                                          \
			cr_assert_fail(format "\n%s", ##__VA_ARGS__, (trial)->story);                                  \
	} while (0)

/* exercises.c */

extern const struct exercise exercises[];
extern const uint32_t exercise_count;

/* Few credits make chunks small, but would put all the slices of a sparse round in one transaction. */
static inline uint32_t credits_for(const struct exercise *exercise)
{
	return exercise->table.row_length && !exercise->table.length ? 0 : 4;
}

/* The set of those whose names start with @prefix. */
uint32_t exercises_named(const char *prefix);
uint32_t exercises_with(unsigned flags);
/* Resume the trial's newest checkpoint in another job, and check that its dense sync counts stand at one round. */
void expect_checkpoint_of_whole_rounds(struct trial *trial);

/* trial.c */

/* Start the job. The lanes begin, by opening their tables, when the simulation next runs. */
struct trial *trial_create(const struct trial_options *options);
/* Give a reader, or a worker that joins later, its lanes. A trial has one such guest at most. */
void trial_add_guest(struct trial *trial, struct sim_process *guest);
void trial_destroy(struct trial *trial);
void trial_note(struct trial *trial, const char *format, ...) TIL_PRINTF(2, 3);
/* Run until every lane has finished, or one has met an error. Returns whether none has. */
bool trial_run(struct trial *trial);
/* Wait until the shards have their backups again, and check the tables and their copies. */
void trial_verify(struct trial *trial);
/* Have the workers leave, and check that every process that has not been harmed then ends well. */
void trial_end(struct trial *trial);

/* What the repeatable exercises gave. */
struct outcome {
	uint64_t results[MOST_EXERCISES];
	uint64_t tables[MOST_EXERCISES];
};

/* The outcome of the same work on as many shards, with no replicas and no faults. */
struct outcome undisturbed_outcome(const struct trial_options *options);
void trial_expect_outcome(struct trial *trial, const struct outcome *expected);

/* folder.c: a temporary one for checkpoints. */

struct folder {
	char path[256];
};

struct folder make_folder(void);
void remove_folder(const struct folder *folder);

/* copies.c */

/* The scheduler's map, or NULL while there is no scheduler that has one. */
const struct ps_partition_map *current_map(const struct sim_job *job);
/* That server's copy of @shard, or NULL. */
struct ps_shard *copy_on(const struct sim_process *server, uint32_t shard);
struct ps_store *primary_store(const struct sim_job *job, uint32_t shard, uint32_t table);
/* Run until every shard has a current backup with nothing unconfirmed, or only one server is left. */
void await_backups(struct trial *trial);
void expect_copies_to_agree(struct trial *trial, const struct lane *lane);
uint64_t digest_of_table(const struct trial *trial, uint32_t table);
uint64_t digest_bytes(uint64_t digest, const void *data, size_t bytes);

#endif
