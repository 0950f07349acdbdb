/* Where copies are placed, for random shapes of job and random losses, joins and drains. */
#include "cluster/scheduler/placement_policy.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

enum {
	MOST_HOSTS = 12,
	MOST_LCORES = 4
};

static const char *const machines[MOST_HOSTS] = {"a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"};
static struct ps_policy_host hosts[MOST_HOSTS];
static struct ps_policy policy = {.hosts = hosts};
static unsigned seed, random_state;
static uint32_t machine_count; /* 0 for one to each host. */
static uint32_t equal_lcores;  /* 0 if they differ. */

static void free_map(void)
{
	free(policy.map);
	policy.map = NULL;
}

TestSuite(policy, .fini = free_map);

static uint32_t below(uint32_t limit)
{
	return (uint32_t)rand_r(&random_state) % limit;
}

static void add_host(uint32_t rank)
{
	hosts[rank] = (struct ps_policy_host){equal_lcores ? equal_lcores : 1 + below(MOST_LCORES),
	                                      machines[machine_count ? below(machine_count) : rank]};
	if (rank >= policy.host_count)
		policy.host_count = rank + 1;
}

static void start_job(uint32_t host_count)
{
	uint32_t shards = 0;

	free_map();
	memset(hosts, 0, sizeof(hosts));
	for (policy.host_count = 0; policy.host_count < host_count;) {
		add_host(policy.host_count);
		shards += PS_SHARDS_PER_LCORE * hosts[policy.host_count - 1].lcores;
	}
	policy.map = calloc(1, ps_map_bytes(shards));
	policy.map->count = shards;
	ps_policy_place_all(&policy, 2);
}

static uint32_t count_on(uint32_t rank, bool with_backups)
{
	uint32_t count = 0;

	for (uint32_t index = 0; index < policy.map->count; index++)
		count += ps_is_primary(&policy.map->shards[index], (int)rank) ||
		         (with_backups && ps_is_backup(&policy.map->shards[index], (int)rank));
	return count;
}

static uint32_t count_hosts(const char *not_on_machine)
{
	uint32_t count = 0;

	for (uint32_t rank = 0; rank < policy.host_count; rank++)
		count += hosts[rank].lcores && strcmp(hosts[rank].machine, not_on_machine) != 0;
	return count;
}

static void check_places(bool is_at_rest)
{
	for (uint32_t index = 0; index < policy.map->count; index++) {
		const struct ps_partition *shard = &policy.map->shards[index];
		const struct ps_policy_host *primary = &hosts[shard->primary.host],
		                            *backup = &hosts[shard->backup.host];

		cr_assert(shard->backup_state == PS_BACKUP_CURRENT && primary != backup, "seed %u", seed);
		cr_assert(shard->primary.lcore < primary->lcores && shard->backup.lcore < backup->lcores, "seed %u",
		          seed);
		if (is_at_rest && count_hosts(primary->machine))
			cr_assert_str_neq(primary->machine, backup->machine, "seed %u: shard %u has one machine", seed,
			                  index);
	}
}

/* No host would be less busy with one more primary than another is now. Equal hosts also hold about as many copies. */
static void check_balance(void)
{
	for (uint32_t from = 0; from < policy.host_count; from++) {
		for (uint32_t to = 0; hosts[from].lcores && to < policy.host_count; to++) {
			cr_assert_geq((count_on(to, false) + 1) * hosts[from].lcores,
			              count_on(from, false) * hosts[to].lcores,
			              "seed %u: host %u has too many primaries beside %u", seed, from, to);
			if (equal_lcores && !machine_count && hosts[to].lcores)
				cr_assert_leq(count_on(from, true), count_on(to, true) + 2,
				              "seed %u: copies of %u and %u", seed, from, to);
		}
	}
}

static void promote(struct ps_partition *shard)
{
	*shard = (struct ps_partition){.primary = shard->backup};
}

static void add_missing_backups(void)
{
	for (uint32_t index = 0; index < policy.map->count; index++) {
		struct ps_partition *shard = &policy.map->shards[index];

		if (shard->backup_state != PS_NO_BACKUP)
			continue;
		cr_assert(ps_policy_choose_backup(&policy, index, &shard->backup), "seed %u", seed);
		cr_assert_not(hosts[shard->backup.host].is_draining, "seed %u", seed);
		shard->backup_state = PS_BACKUP_CURRENT;
	}
}

static uint32_t move_until_at_rest(bool evens_out)
{
	struct ps_move move;
	uint32_t moves = 0;

	for (; ps_policy_choose_move(&policy, evens_out, &move); moves++) {
		cr_assert_lt(moves, 4 * policy.map->count, "seed %u: the moves do not end", seed);
		struct ps_partition *shard = &policy.map->shards[move.shard], old = *shard;

		cr_assert(move.hands_over || move.backup.host != old.backup.host, "seed %u: no third host", seed);
		shard->primary = move.hands_over ? old.backup : old.primary;
		shard->backup = move.hands_over ? old.primary : move.backup;
		check_places(false);
	}
	return moves;
}

static void lose(uint32_t rank)
{
	hosts[rank] = (struct ps_policy_host){.machine = ""};
	for (struct ps_partition *shard = policy.map->shards; shard < policy.map->shards + policy.map->count; shard++) {
		if (ps_is_primary(shard, (int)rank))
			promote(shard);
		else if (ps_is_backup(shard, (int)rank))
			shard->backup_state = PS_NO_BACKUP;
	}
	add_missing_backups();
}

static void change_one_host(void)
{
	uint32_t rank = below(policy.host_count < MOST_HOSTS ? policy.host_count + 1 : MOST_HOSTS);

	for (uint32_t vacant = 0; vacant < MOST_HOSTS; vacant++)
		hosts[vacant].machine = hosts[vacant].lcores ? hosts[vacant].machine : "";
	if (!hosts[rank].lcores) {
		add_host(rank);
		move_until_at_rest(true);
		check_places(true);
		check_balance();
	} else if (count_hosts("") > 2) {
		hosts[rank].is_draining = below(2);
		move_until_at_rest(hosts[rank].is_draining && below(2));
		cr_assert(!hosts[rank].is_draining || !count_on(rank, true), "seed %u: the drain left a copy", seed);
		lose(rank);
		check_places(false);
	}
}

Test(policy, copies_stay_apart_and_even_through_losses_joins_and_drains)
{
	for (seed = 1; seed <= 300; seed++) {
		random_state = seed;
		machine_count = below(4);
		equal_lcores = below(3);
		start_job(2 + below(6));
		check_places(true);
		check_balance();
		cr_assert_eq(move_until_at_rest(true), 0, "seed %u: a new job has shards to move", seed);
		for (int change = 0; change < 8; change++)
			change_one_host();
	}
}

Test(policy, the_shards_of_a_lost_server_go_to_different_servers)
{
	equal_lcores = 1;
	for (uint32_t servers = 3; servers <= 8; servers++) {
		start_job(servers);
		for (uint32_t rank = 0; rank < servers; rank++)
			cr_expect_neq(policy.map->shards[rank].backup.host,
			              policy.map->shards[servers + rank].backup.host, "server %u of %u", rank, servers);
	}
}

Test(policy, each_lcore_starts_with_two_primaries_and_two_backups)
{
	uint32_t primaries[3][4] = {0}, backups[3][4] = {0};

	equal_lcores = 4;
	start_job(3);
	for (struct ps_partition *shard = policy.map->shards; shard < policy.map->shards + policy.map->count; shard++) {
		primaries[shard->primary.host][shard->primary.lcore]++;
		backups[shard->backup.host][shard->backup.lcore]++;
	}
	for (int place = 0; place < 12; place++)
		cr_expect(primaries[place / 4][place % 4] == 2 && backups[place / 4][place % 4] == 2, "place %d",
		          place);
}
