/** @file What ps-lite's objects send each other: calls from a worker's KVWorker to a server, and otherwise mail. */
#ifndef PS_INTERNAL_ENVELOPE_H_
#define PS_INTERNAL_ENVELOPE_H_

#include <ps/base.h>
#include <tillite/ps_call.h>
#include <tillite/ps_control.h>

// Not inside ps, which programs open with `using namespace`.
namespace til_lite
{

constexpr unsigned kService = TIL_PS_MAX_SERVICES - 1;

/** The parts of a call and of its reply. A command's body travels as kValues. */
enum Part {
	kHead,
	kKeys,
	kValues,
	kLengths
};

enum Kind : uint8_t {
	kPush = 1,
	kPull = 2,
	kPushPull = 3,
	kCommand = 4,
	kAnswer = 8,
	kReply = 16 /**< To a push or pull that came as mail. */
};

struct Envelope {
	Kind kind;
	uint8_t to_role; /**< A til_ps_role, whose values are also ps-lite's groups. */
	uint16_t to_instance;
	int32_t app;
	int32_t customer;
	int32_t sender;
	int32_t timestamp;
	int32_t command;
	int32_t priority;
	// What the ByteDance fork tells a handler about the worker's buffer.
	int32_t value_count;
	uint64_t value_address;
	int16_t source_type, source_id, destination_type, destination_id;
};

/** The header of the reply to a pull. The keys themselves need not travel back. */
struct ReplyHeader {
	uint64_t key_count;
	uint64_t first_key;
};

struct Message {
	Envelope envelope;
	til_ps_incoming *call; /**< Null for mail. */
	std::string body;      /**< Of a command or an answer, or the parts of a mailed push, pull or reply. */
	uint64_t arrival;
};

inline std::string BodyOf(const til_ps_message &message)
{
	const til_ps_part &part = message.parts[kValues];
	return part.bytes ? std::string(static_cast<const char *>(part.data), part.bytes) : std::string();
}

template <class V> til_ps_part PartOf(const V *data, size_t count)
{
	return {const_cast<V *>(data), count * sizeof(V)};
}

} // namespace til_lite

#endif
