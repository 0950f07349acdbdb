/**
 * @file Pushes and pulls of a KVWorker outside a worker, as on the scheduler. Only workers have connections to the
 * servers, so such a request and its reply each travel as mail.
 */
#ifndef PS_INTERNAL_MAILED_CALLS_H_
#define PS_INTERNAL_MAILED_CALLS_H_

#include <array>
#include <cstring>
#include <ps/internal/launch.h>
#include <ps/internal/mailbox.h>

namespace til_lite
{

using PartSizes = std::array<uint64_t, TIL_PS_MAX_PARTS>;

/** How often the monitor checks the job. Whatever exceeds twice this between two checks was spent suspended. */
constexpr uint64_t kMonitorPeriodNs = 200000000;

/** Send the envelope, the size of each part, and the parts. @return 0 or a til_ps_mail() error. */
inline int MailParts(til_ps *ps, int node, const Envelope &envelope, const til_ps_message &message)
{
	std::string bytes(reinterpret_cast<const char *>(&envelope), sizeof(envelope));
	PartSizes sizes;

	for (size_t i = 0; i < sizes.size(); i++)
		sizes[i] = message.parts[i].bytes;
	bytes.append(reinterpret_cast<const char *>(sizes.data()), sizeof(sizes));
	for (const til_ps_part &part : message.parts) {
		if (part.bytes)
			bytes.append(static_cast<const char *>(part.data), part.bytes);
	}
	return til_ps_mail(ps, RoleOfNode(node), RankOfNode(node), bytes.data(), bytes.size());
}

/** The parts in the body of what MailParts() sent. They point into @p body, and are not aligned. */
inline til_ps_message MailedParts(const std::string &body)
{
	til_ps_message message = {};
	PartSizes sizes;
	size_t at = sizeof(sizes);

	CHECK(body.size() >= at) << "A request or reply is cut short.";
	std::memcpy(sizes.data(), body.data(), at);
	for (size_t i = 0; i < sizes.size(); at += sizes[i++]) {
		CHECK(sizes[i] <= body.size() - at) << "A request or reply is cut short.";
		message.parts[i] = PartOf(body.data() + at, sizes[i]);
	}
	return message;
}

/** The mailed requests that await their replies. To the caller each behaves as a til_ps_call(). */
class MailedCalls
{
public:
	int Start(til_ps *ps, int server, til_ps_message message, til_ps_message *reply, const til_ps_how &how)
	{
		Envelope envelope = *static_cast<const Envelope *>(message.parts[kHead].data);
		Key key = KeyOf(server, envelope);
		Lock lock(mutex_);

		open_[key] = {reply, how, til_clock_ns(), 0};
		lock.unlock();
		message.parts[kHead] = {};

		int status = MailParts(ps, NodeId(TIL_PS_SERVER, server), envelope, message);

		if (status) {
			lock.lock();
			open_.erase(key);
		}
		return status;
	}
	void OnReply(const Message &message)
	{
		Lock lock(mutex_);
		auto found = open_.find(KeyOf(RankOfNode(message.envelope.sender), message.envelope));

		if (found == open_.end()) {
			LOG(WARNING) << "node " << message.envelope.sender << " owed no response to request "
			             << message.envelope.timestamp;
			return;
		}

		OpenCall call = found->second;

		open_.erase(found);
		lock.unlock();
		if (call.reply)
			Store(MailedParts(message.body), *call.reply);
		call.how.done(call.how.context, 0);
	}
	/** @return Why some request will never be answered, or "" if all still may be. */
	std::string FindOverdue(til_ps *ps)
	{
		Lock lock(mutex_);
		uint64_t now_ns = til_clock_ns();

		for (auto &entry : open_) {
			OpenCall &call = entry.second;
			int server = std::get<0>(entry.first);
			const char *cause = nullptr;

			call.waited_ns += std::min(now_ns - call.checked_ns, 2 * kMonitorPeriodNs);
			call.checked_ns = now_ns;
			if (!finalizing_ && !til_ps_is_present(ps, TIL_PS_SERVER, server))
				cause = " before it left the job; give its ps::Finalize() a barrier";
			else if (call.waited_ns > call.how.timeout_ns)
				cause = " within the `timeout` setting; its handler must call Response";
			if (cause)
				return "server " + std::to_string(server) + " did not answer request " +
				       std::to_string(std::get<4>(entry.first)) + cause;
		}
		return "";
	}
	/** From now on nobody waits for a reply, so a server may leave without giving one. */
	void BeginFinalize()
	{
		Lock lock(mutex_);
		finalizing_ = true;
	}
	/** End the requests that are still open, as a finalized server does by refusing them. */
	void Abandon()
	{
		std::map<Key, OpenCall> abandoned;
		Lock lock(mutex_);

		abandoned.swap(open_);
		finalizing_ = false;
		lock.unlock();
		for (const auto &entry : abandoned)
			entry.second.how.done(entry.second.how.context, -EREMOTEIO);
	}

private:
	using Key = std::tuple<int, int, int, int, int>;
	struct OpenCall {
		til_ps_message *reply;
		til_ps_how how;
		uint64_t checked_ns;
		uint64_t waited_ns;
	};

	static Key KeyOf(int server, const Envelope &envelope)
	{
		return Key(server, envelope.to_instance, envelope.app, envelope.customer, envelope.timestamp);
	}
	/** Each part goes to the buffer that was offered if it fits, and otherwise to memory that the caller frees. */
	static void Store(const til_ps_message &from, til_ps_message &to)
	{
		for (int i = 0; i < TIL_PS_MAX_PARTS; i++) {
			size_t bytes = from.parts[i].bytes;

			if (bytes > to.parts[i].bytes)
				to.parts[i].data = std::malloc(bytes);
			CHECK(!bytes || to.parts[i].data) << "There is no memory for a reply of " << bytes << " bytes.";
			if (bytes)
				std::memcpy(to.parts[i].data, from.parts[i].data, bytes);
			to.parts[i].bytes = bytes;
		}
	}

	std::mutex mutex_;
	std::map<Key, OpenCall> open_;
	bool finalizing_ = false;
};

} // namespace til_lite

#endif
