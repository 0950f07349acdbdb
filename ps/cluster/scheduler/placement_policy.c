/*
 * Hosts share the primaries, which do most of the work, and the copies, which take the memory, in proportion to their
 * lcores. A backup on another machine than its primary counts for more than an even share of the copies.
 */
#include "cluster/scheduler/placement_policy.h"

#include "protocol/placement.h"
#include <string.h>

static void count_copies(const struct ps_policy *policy)
{
	struct ps_policy_host *hosts = policy->hosts;

	for (uint32_t rank = 0; rank < policy->host_count; rank++)
		hosts[rank].primaries = hosts[rank].copies = 0;
	for (uint32_t index = 0; index < policy->map->count; index++) {
		const struct ps_partition *shard = &policy->map->shards[index];

		hosts[shard->primary.host].primaries++;
		hosts[shard->primary.host].copies++;
		if (shard->backup_state != PS_NO_BACKUP)
			hosts[shard->backup.host].copies++;
	}
}

static void count_shared(const struct ps_policy *policy, int primary)
{
	for (uint32_t rank = 0; rank < policy->host_count; rank++)
		policy->hosts[rank].shared = 0;
	for (uint32_t index = 0; index < policy->map->count; index++) {
		const struct ps_partition *shard = &policy->map->shards[index];

		if (ps_is_primary(shard, primary) && shard->backup_state != PS_NO_BACKUP)
			policy->hosts[shard->backup.host].shared++;
	}
}

static bool is_open(const struct ps_policy_host *host)
{
	return host->lcores && !host->is_draining && !host->is_avoided;
}

static bool are_apart(const struct ps_policy_host *one, const struct ps_policy_host *other)
{
	return strcmp(one->machine, other->machine) != 0;
}

/* Whether @count on @host is less for each lcore than @other_count on @other. */
static bool is_lighter(uint32_t count, const struct ps_policy_host *host, uint32_t other_count,
                       const struct ps_policy_host *other)
{
	return (uint64_t)count * other->lcores < (uint64_t)other_count * host->lcores;
}

static bool is_better_for_backup(const struct ps_policy_host *host, const struct ps_policy_host *other,
                                 const struct ps_policy_host *primary)
{
	if (are_apart(host, primary) != are_apart(other, primary))
		return are_apart(host, primary);
	if (is_lighter(other->copies + 1, other, host->copies + 1, host))
		return false;
	return is_lighter(host->copies + 1, host, other->copies + 1, other) || host->shared < other->shared;
}

/* Returns NULL if there is none. Among equals the next rank after @primary wins, so that backups form a ring. */
static const struct ps_policy_host *best_host_for_backup(const struct ps_policy *policy, uint32_t primary)
{
	const struct ps_policy_host *best = NULL;

	count_shared(policy, (int)primary);
	for (uint32_t step = 1; step < policy->host_count; step++) {
		const struct ps_policy_host *host = &policy->hosts[(primary + step) % policy->host_count];

		if (is_open(host) && (!best || is_better_for_backup(host, best, &policy->hosts[primary])))
			best = host;
	}
	return best;
}

static struct ps_place emptiest_lcore(const struct ps_policy *policy, const struct ps_policy_host *host)
{
	struct ps_place best = {.host = (uint16_t)(host - policy->hosts)};
	uint16_t copies[PS_VIRTUAL_SHARDS] = {0};

	for (uint32_t index = 0; index < policy->map->count; index++) {
		const struct ps_partition *shard = &policy->map->shards[index];

		if (ps_is_primary(shard, best.host))
			copies[shard->primary.lcore]++;
		else if (ps_is_backup(shard, best.host))
			copies[shard->backup.lcore]++;
	}
	for (uint32_t lcore = 1; lcore < host->lcores; lcore++)
		if (copies[lcore] < copies[best.lcore])
			best.lcore = (uint16_t)lcore;
	return best;
}

bool ps_policy_choose_backup(const struct ps_policy *policy, uint32_t shard, struct ps_place *backup)
{
	count_copies(policy);

	const struct ps_policy_host *host = best_host_for_backup(policy, policy->map->shards[shard].primary.host);

	if (host)
		*backup = emptiest_lcore(policy, host);
	return host;
}

static bool choose_draining_move(const struct ps_policy *policy, struct ps_move *move)
{
	for (uint32_t index = 0; index < policy->map->count; index++) {
		const struct ps_policy_host *primary = &policy->hosts[policy->map->shards[index].primary.host];
		const struct ps_policy_host *backup = &policy->hosts[policy->map->shards[index].backup.host];

		*move = (struct ps_move){.shard = index, .hands_over = primary->is_draining && is_open(backup)};
		if (move->hands_over || (backup->is_draining && ps_policy_choose_backup(policy, index, &move->backup)))
			return true;
	}
	return false;
}

/* Handing one primary over lowers the sum of primaries x (primaries + 1) / lcores, so it cannot go on for ever. */
static bool should_hand_over(const struct ps_policy_host *from, const struct ps_policy_host *to)
{
	return is_open(to) && is_lighter(to->primaries + 1, to, from->primaries, from);
}

static int primaries_at(const struct ps_partition_map *map, struct ps_place place)
{
	int count = 0;

	for (uint32_t index = 0; index < map->count; index++)
		count += map->shards[index].primary.host == place.host &&
		         map->shards[index].primary.lcore == place.lcore;
	return count;
}

/* Of the handovers that help, takes the one from the busiest lcore to the idlest. */
static bool choose_handover(const struct ps_policy *policy, struct ps_move *move)
{
	int best_gain = 0;
	bool found = false;

	for (uint32_t index = 0; index < policy->map->count; index++) {
		const struct ps_partition *shard = &policy->map->shards[index];

		if (!should_hand_over(&policy->hosts[shard->primary.host], &policy->hosts[shard->backup.host]))
			continue;
		int gain = primaries_at(policy->map, shard->primary) - primaries_at(policy->map, shard->backup);

		if (!found || gain > best_gain) {
			*move = (struct ps_move){.shard = index, .hands_over = true};
			best_gain = gain;
			found = true;
		}
	}
	return found;
}

/* The host with the fewest primaries backs up none of the busiest one's. It gets a backup, to take over next. */
static bool prepare_handover(const struct ps_policy *policy, struct ps_move *move)
{
	const struct ps_policy_host *from = NULL, *to = NULL;
	int most = 0;

	for (const struct ps_policy_host *host = policy->hosts; host < policy->hosts + policy->host_count; host++) {
		if (!is_open(host))
			continue;
		if (!from || is_lighter(from->primaries, from, host->primaries, host))
			from = host;
		if (!to || is_lighter(host->primaries + 1, host, to->primaries + 1, to))
			to = host;
	}
	if (!to || !should_hand_over(from, to))
		return false;
	for (uint32_t index = 0; index < policy->map->count; index++) {
		const struct ps_partition *shard = &policy->map->shards[index];

		if (&policy->hosts[shard->primary.host] == from && primaries_at(policy->map, shard->primary) > most) {
			most = primaries_at(policy->map, shard->primary);
			*move = (struct ps_move){.shard = index, .backup = emptiest_lcore(policy, to)};
		}
	}
	return true;
}

/* Moves a backup off its primary's machine, or else from the fullest host that has an emptier one to give it to. */
static bool choose_backup_move(const struct ps_policy *policy, struct ps_move *move)
{
	const struct ps_policy_host *fullest = NULL;

	for (uint32_t index = 0; index < policy->map->count; index++) {
		const struct ps_partition *shard = &policy->map->shards[index];
		const struct ps_policy_host *primary = &policy->hosts[shard->primary.host];
		const struct ps_policy_host *from = &policy->hosts[shard->backup.host];
		const struct ps_policy_host *to = best_host_for_backup(policy, shard->primary.host);

		if (!to || are_apart(to, primary) < are_apart(from, primary))
			continue;
		bool separates = are_apart(to, primary) > are_apart(from, primary);

		if (!separates && (!is_lighter(to->copies + 1, to, from->copies, from) ||
		                   (fullest && !is_lighter(fullest->copies, fullest, from->copies, from))))
			continue;
		*move = (struct ps_move){.shard = index, .backup = emptiest_lcore(policy, to)};
		if (separates)
			return true;
		fullest = from;
	}
	return fullest;
}

bool ps_policy_choose_move(const struct ps_policy *policy, bool evens_out, struct ps_move *move)
{
	count_copies(policy);
	return choose_draining_move(policy, move) ||
	       (evens_out &&
	        (choose_handover(policy, move) || prepare_handover(policy, move) || choose_backup_move(policy, move)));
}

void ps_policy_place_all(const struct ps_policy *policy, uint32_t replicas)
{
	struct ps_partition_map *map = policy->map;
	struct ps_move move;

	map->epoch = 1;
	for (uint32_t index = 0; index < map->count;)
		for (uint32_t rank = 0; rank < policy->host_count; rank++)
			for (uint32_t lcore = 0; lcore < policy->hosts[rank].lcores; lcore++)
				map->shards[index++] = (struct ps_partition){
				        .primary = {(uint16_t)rank, (uint16_t)lcore}, .primary_epoch = 1};
	if (replicas == 1)
		return;
	for (uint32_t index = 0; index < map->count; index++) {
		ps_policy_choose_backup(policy, index, &map->shards[index].backup);
		map->shards[index].backup_epoch = 1;
		map->shards[index].backup_state = PS_BACKUP_CURRENT;
	}
	/* The last shards had few hosts to choose from. */
	for (count_copies(policy); choose_backup_move(policy, &move); count_copies(policy))
		map->shards[move.shard].backup = move.backup;
}
