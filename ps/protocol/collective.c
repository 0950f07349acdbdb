#include "protocol/collective.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#define CALL_TEXT_MAX 128

static const char *const reductions[] = {"sum", "mean", "min", "max", "product", "band", "bor", "bxor"};

int ps_check_reduction(unsigned type, unsigned reduction)
{
	bool is_float = type <= TIL_PS_BFLOAT16 || type == TIL_PS_FLOAT32_AS_BFLOAT16;

	if (type > TIL_PS_FLOAT32_AS_BFLOAT16 || reduction > TIL_PS_REDUCE_BXOR)
		return til_fail(-EINVAL, "a collective has type %d and reduction %d, and one is unknown", (int)type,
		                (int)reduction);
	if (is_float ? reduction >= TIL_PS_REDUCE_BAND : type == TIL_PS_BOOL && reduction == TIL_PS_REDUCE_MEAN)
		return til_fail(-EINVAL, "there is no %s of %s; convert the values to %s", reductions[reduction],
		                til_ps_type_name(type), is_float ? "integers" : "numbers");
	return 0;
}

static const char *describe(const struct ps_collective_call *call, char text[CALL_TEXT_MAX])
{
	static const struct {
		const char *name;
		const char *before_root; /* NULL if it has no root. */
	} kinds[] = {
	        [PS_ALLREDUCE] = {"an allreduce"},          [PS_BROADCAST] = {"a broadcast", "from"},
	        [PS_ALLGATHER] = {"an allgather"},          [PS_REDUCE] = {"a reduce", "to"},
	        [PS_REDUCE_SCATTER] = {"a reduce-scatter"}, [PS_GATHER] = {"a gather", "to"},
	        [PS_SCATTER] = {"a scatter", "from"},       [PS_ALLTOALL] = {"an all-to-all"},
	        [PS_GROUP_BARRIER] = {"a barrier"},         [PS_PAIR] = {"an all-to-all with a part", "from"},
	};
	bool is_total = call->kind == PS_ALLGATHER || call->kind == PS_GATHER || call->kind == PS_SCATTER;
	char size[64] = "", root[32] = "";

	if (call->kind > PS_PAIR || call->reduction > TIL_PS_REDUCE_BXOR)
		return "an unknown call";
	if (ps_call_reduces(call))
		snprintf(size, sizeof(size), " (%s) of %" PRIu64 " %s", reductions[call->reduction], call->length,
		         til_ps_type_name(call->type));
	else if (call->kind != PS_ALLTOALL && call->kind != PS_GROUP_BARRIER)
		snprintf(size, sizeof(size), " of %" PRIu64 " bytes%s", call->length, is_total ? " in all" : "");
	if (kinds[call->kind].before_root)
		snprintf(root, sizeof(root), " %s worker %u", kinds[call->kind].before_root, call->root);
	snprintf(text, CALL_TEXT_MAX, "%s%s%s", kinds[call->kind].name, size, root);
	return text;
}

void ps_describe_mismatch(char text[TIL_ERROR_MAX], uint64_t number, const struct ps_collective_call *first,
                          uint32_t first_rank, const struct ps_collective_call *second, uint32_t second_rank)
{
	char one[CALL_TEXT_MAX], other[CALL_TEXT_MAX];

	snprintf(text, TIL_ERROR_MAX,
	         "collective %" PRIu64 " is %s on worker %u but %s on worker %u; start the same ones in the same order",
	         number + 1, describe(first, one), first_rank, describe(second, other), second_rank);
}
