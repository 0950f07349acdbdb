#include "harness/distance.h"

#define WITHIN_ONE_CORE_NS 80
#define WITHIN_ONE_AMD_L3_NS 200

void distance_note(struct round_trips *seen, double round_trip_ns)
{
	seen->counts[round_trip_ns < DISTANCE_LONGEST_NS ? (unsigned)round_trip_ns : DISTANCE_LONGEST_NS]++;
}

/*
 * The usual round trip between two near cores, or 0 if none was seen. It is the lower decile rather than the minimum,
 * because a delayed trip between two threads of one core can look like a fast one between cores.
 */
static unsigned between_cores_ns(const struct round_trips *seen)
{
	unsigned total = 0, quicker = 0;

	for (unsigned ns = WITHIN_ONE_CORE_NS; ns <= DISTANCE_LONGEST_NS; ns++)
		total += seen->counts[ns];
	for (unsigned ns = WITHIN_ONE_CORE_NS; ns <= DISTANCE_LONGEST_NS; ns++)
		if (10 * (quicker += seen->counts[ns]) > total)
			return ns;
	return 0;
}

enum distance distance_of_trip(const struct round_trips *seen, double round_trip_ns)
{
	if (seen->on_amd)
		return round_trip_ns > WITHIN_ONE_AMD_L3_NS ? FAR : NEAR;

	unsigned near_ns = between_cores_ns(seen);

	if (2 * round_trip_ns < near_ns)
		return UNCLEAR;
	return near_ns && round_trip_ns > 2 * near_ns ? FAR : NEAR;
}
