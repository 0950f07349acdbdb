/* What workers and shards both know about a collective: its types, and how to name it in an error. */
#ifndef PS_PROTOCOL_COLLECTIVE_H
#define PS_PROTOCOL_COLLECTIVE_H

#include "protocol/message.h"
#include "protocol/table_spec.h"
#include <tillite/ps_collective.h>

static inline bool ps_call_reduces(const struct ps_collective_call *call)
{
	return call->kind == PS_ALLREDUCE || call->kind == PS_REDUCE || call->kind == PS_REDUCE_SCATTER;
}

/* The type of the elements that `length` counts, in the caller's memory and between hosts. */
static inline enum til_ps_type ps_call_type(const struct ps_collective_call *call)
{
	if (!ps_call_reduces(call))
		return TIL_PS_UINT8;
	return call->type == TIL_PS_FLOAT32_AS_BFLOAT16 ? TIL_PS_FLOAT32 : (enum til_ps_type)call->type;
}

static inline enum til_ps_type ps_call_wire_type(const struct ps_collective_call *call)
{
	return call->type == TIL_PS_FLOAT32_AS_BFLOAT16 ? TIL_PS_BFLOAT16 : ps_call_type(call);
}

static inline const char *ps_loss_text(enum ps_loss loss)
{
	return loss == PS_LOST_BY_DEATH ? "has died" : "has left the job";
}

/* Fails with -EINVAL unless both are known, and the reduction is defined for the type. */
int ps_check_reduction(unsigned type, unsigned reduction);
/* The error for two workers that have made different calls as their group's collective @number, counted from 0. */
void ps_describe_mismatch(char text[TIL_ERROR_MAX], uint64_t number, const struct ps_collective_call *first,
                          uint32_t first_rank, const struct ps_collective_call *second, uint32_t second_rank);

#endif
