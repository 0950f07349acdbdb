/* The fuzzer's input, read as a script. */
#ifndef FUZZ_CONTROL_SCRIPT_H
#define FUZZ_CONTROL_SCRIPT_H

#include "cluster/message.h"

#define SECOND UINT64_C(1000000000)

struct script {
	const uint8_t *next;
	size_t left;
};

static inline uint8_t take(struct script *script)
{
	return script->left ? (script->left--, *script->next++) : 0;
}

static inline uint32_t take_small_or_any(struct script *script)
{
	uint8_t byte = take(script);

	return byte < 250 ? byte % 8 : byte == 250 ? 100000 : UINT32_MAX;
}

static inline size_t take_bytes(struct script *script, const void **data)
{
	size_t bytes = take(script);

	bytes = bytes < script->left ? bytes : script->left;
	*data = script->next;
	script->next += bytes;
	script->left -= bytes;
	return bytes;
}

static inline struct ps_message take_message(struct script *script)
{
	struct ps_message message = {.type = take(script) % PS_MESSAGE_TYPES};

	message.id = take(script);
	message.status = (int32_t)take(script) - 128;
	message.role = take_small_or_any(script);
	message.rank = take_small_or_any(script);
	message.number = (uint64_t)(int64_t)(int32_t)take_small_or_any(script);
	message.bytes = take_bytes(script, &message.body);
	return message;
}

void fuzz_scheduler(struct script script, bool has_replicas);

#endif
