/** @file One push or pull: cut into a call per server, with the replies joined in the caller's own arrays. */
#ifndef PS_INTERNAL_EXCHANGE_H_
#define PS_INTERNAL_EXCHANGE_H_

#include <numeric>
#include <ps/internal/endpoint.h>
#include <ps/sarray.h>

namespace ps
{

/** With no lens, each key has vals.size() / keys.size() values. */
template <class Val> struct KVPairs {
	SArray<Key> keys;
	SArray<Val> vals;
	SArray<int> lens;
	int priority = 0;
};

} // namespace ps

namespace til_lite
{

/** Where a pull's values or lengths go. A container with a size is captured now, as it may be gone by the reply. */
template <class V> class Output
{
public:
	void SetOutput(ps::SArray<V> *array)
	{
		wanted_ = array != nullptr;
		if (array && array->empty())
			empty_array_ = array;
		else if (array)
			storage = *array;
	}
	void SetOutput(std::vector<V> *vector)
	{
		wanted_ = vector != nullptr;
		if (vector && vector->empty())
			empty_vector_ = vector;
		else if (vector)
			View(*vector);
	}
	bool wanted() const
	{
		return wanted_;
	}
	bool awaits_size() const
	{
		return empty_array_ || empty_vector_;
	}
	/** Give an empty container its size. */
	void ResizeIfEmpty(size_t count, std::mutex &mutex)
	{
		if (!awaits_size())
			return;

		Lock lock(mutex);

		if (empty_array_) {
			if (empty_array_->empty())
				empty_array_->resize(count);
			storage = *empty_array_;
		} else {
			if (empty_vector_->empty())
				empty_vector_->resize(count);
			View(*empty_vector_);
		}
	}

	ps::SArray<V> storage;

private:
	void View(std::vector<V> &vector)
	{
		storage = ps::SArray<V>(std::shared_ptr<V>(), vector.data(), vector.size());
	}

	ps::SArray<V> *empty_array_ = nullptr;
	std::vector<V> *empty_vector_ = nullptr;
	bool wanted_ = false;
};

template <class Val> class Exchange : public Request
{
public:
	using Slices = std::vector<std::pair<bool, ps::KVPairs<Val>>>;

	Exchange(Endpoint *endpoint, Kind kind, int command, std::function<void()> callback)
	    : endpoint_(endpoint), callback_(std::move(callback)), command_(command), kind_(kind)
	{
	}
	Exchange(const Exchange &) = delete;
	Exchange &operator=(const Exchange &) = delete;
	~Exchange() override
	{
		FreeReplies();
	}

	/** Cut the keys at the end of each server's range. They need only be grouped by server. */
	void SliceByRange(const std::vector<ps::Range> &ranges)
	{
		const ps::Key *keys = sent.keys.data();
		size_t key_count = sent.keys.size(), first = 0, first_value = 0;

		if (!key_count)
			return;
		CHECK(sent.lens.empty() ? sent.vals.size() % key_count == 0 : sent.lens.size() == key_count)
		        << key_count << " keys do not go with " << sent.vals.size() << " values and "
		        << sent.lens.size() << " lens.";
		for (size_t server = 0; server < ranges.size() && first < key_count; server++) {
			size_t last = std::lower_bound(keys + first, keys + key_count, ranges[server].end()) - keys;

			if (last == first)
				continue;
			first_value += AddRange(static_cast<int>(server), first, last - first, first_value);
			first = last;
		}
		CHECK(first == key_count) << "No server owns the key " << keys[first] << '.';
	}
	void SliceAs(Slices slices)
	{
		custom_slices_ = std::move(slices);
		for (size_t server = 0; server < custom_slices_.size(); server++) {
			const ps::KVPairs<Val> &slice = custom_slices_[server].second;

			if (!custom_slices_[server].first)
				continue;

			Subrequest &sub = AddSubrequest(static_cast<int>(server));

			sub.message.parts[kKeys] = PartOf(slice.keys.data(), slice.keys.size());
			sub.message.parts[kValues] = PartOf(slice.vals.data(), slice.vals.size());
			sub.message.parts[kLengths] = PartOf(slice.lens.data(), slice.lens.size());
		}
	}

	static int Start(til_ps *ps, std::unique_ptr<Exchange> owned)
	{
		Exchange &self = *owned;
		Subrequest *subs = self.subrequests_.begin();
		size_t count = self.subrequests_.size();

		self.unanswered.store(count, std::memory_order_relaxed);
		self.by_mail = CallsByMail();

		int timestamp = self.endpoint_->Begin(std::move(owned));

		// Either of these calls may finish the exchange and destroy it.
		if (!count)
			self.Retire(false);
		for (size_t i = 0; i < count; i++)
			self.Send(ps, subs[i]);
		return timestamp;
	}

	ps::KVPairs<Val> sent;
	Output<Val> values;
	Output<int> lengths;

private:
	/** One server's share. */
	struct Subrequest {
		Exchange *exchange;
		int server;
		Envelope envelope;
		ReplyHeader reply_header;
		til_ps_message message;
		til_ps_message offered; /**< The buffers offered for the reply: its most likely final position. */
		til_ps_message reply;
	};

	Subrequest &AddSubrequest(int server)
	{
		Subrequest &sub = subrequests_.Append();

		sub.exchange = this;
		sub.server = server;
		return sub;
	}
	/** @return How many values the keys have. */
	size_t AddRange(int server, size_t first, size_t count, size_t first_value)
	{
		Subrequest &sub = AddSubrequest(server);
		size_t key_count = sent.keys.size(), room = values.storage.size();
		size_t value_count = count * (sent.vals.size() / key_count);

		sub.message.parts[kKeys] = PartOf(sent.keys.data() + first, count);
		if (!sent.lens.empty()) {
			const int *lens = sent.lens.data() + first;

			value_count = std::accumulate(lens, lens + count, size_t(0));
			CHECK(value_count <= sent.vals.size() - first_value)
			        << "The lens add up to more than the " << sent.vals.size() << " values.";
			sub.message.parts[kLengths] = PartOf(lens, count);
		}
		sub.message.parts[kValues] = PartOf(sent.vals.data() + first_value, value_count);

		if (count == key_count)
			sub.offered.parts[kValues] = PartOf(values.storage.data(), room);
		else if (kind_ == kPushPull && room == sent.vals.size())
			sub.offered.parts[kValues] = PartOf(values.storage.data() + first_value, value_count);
		else if (kind_ == kPull && room % key_count == 0)
			sub.offered.parts[kValues] =
			        PartOf(values.storage.data() + first * (room / key_count), count * (room / key_count));
		if (lengths.storage.size() == key_count)
			sub.offered.parts[kLengths] = PartOf(lengths.storage.data() + first, count);
		return value_count;
	}

	void Send(til_ps *ps, Subrequest &sub)
	{
		const ps::SArray<Val> &labels = kind_ & kPush ? sent.vals : values.storage;
		const til_ps_part &buffer = (kind_ & kPush ? sub.message : sub.offered).parts[kValues];
		Envelope &envelope = sub.envelope;

		envelope = endpoint_->EnvelopeTo(TIL_PS_SERVER, kind_, timestamp, command_);
		envelope.priority = sent.priority;
		envelope.value_address = reinterpret_cast<uintptr_t>(buffer.data ? buffer.data : labels.data());
		envelope.value_count = static_cast<int32_t>(buffer.data ? buffer.bytes / sizeof(Val) : labels.size());
		envelope.source_type = labels.src_device_type_;
		envelope.source_id = static_cast<int16_t>(labels.src_device_id_);
		envelope.destination_type = labels.dst_device_type_;
		envelope.destination_id = static_cast<int16_t>(labels.dst_device_id_);
		sub.message.parts[kHead] = PartOf(&envelope, 1);
		sub.offered.parts[kHead] = PartOf(&sub.reply_header, 1);
		sub.reply = sub.offered;
		Call(ps, sub.server, sub.message, kind_ & kPull ? &sub.reply : nullptr, sent.priority, Done, &sub);
	}

	static void Done(void *context, int status) noexcept
	{
		Subrequest &sub = *static_cast<Subrequest *>(context);
		Exchange &exchange = *sub.exchange;

		if (status) {
			sub.reply = sub.offered;
			exchange.failed_ = true;
			CallFailed(status);
		}
		if (exchange.subrequests_.size() == 1 || --exchange.unanswered == 0)
			exchange.Complete();
	}
	void Complete()
	{
		// Leave the request open, so that no Wait() mistakes it for a success.
		if (failed_ && Session::Get().failure.happened())
			return;
		// The program has abandoned it.
		if (failed_ || endpoint_->closed) {
			callback_ = nullptr;
			Retire(true);
			return;
		}
		if (kind_ & kPull)
			JoinReplies();
		if (callback_)
			std::shared_ptr<Mailbox>(endpoint_->mailbox)->Post([this] { Retire(false); });
		else
			Retire(true);
	}
	/** Release the caller's arrays before its Wait() returns. */
	void Retire(bool in_loop)
	{
		if (callback_ && !endpoint_->closed)
			callback_();
		callback_ = nullptr;
		sent.keys.clear();
		sent.vals.clear();
		sent.lens.clear();
		values.storage.clear();
		lengths.storage.clear();
		custom_slices_.clear();
		endpoint_->Finish(timestamp, in_loop);
	}

	void JoinReplies()
	{
		auto by_first_key = [](const Subrequest &a, const Subrequest &b) {
			return a.reply_header.first_key < b.reply_header.first_key;
		};
		bool lenient = Session::Get().fork_dialect;
		size_t key_count = 0, value_bytes = 0, length_bytes = 0;

		if (!std::is_sorted(subrequests_.begin(), subrequests_.end(), by_first_key))
			std::stable_sort(subrequests_.begin(), subrequests_.end(), by_first_key);
		for (const Subrequest &sub : subrequests_) {
			CHECK(sub.reply_header.key_count || !sub.message.parts[kKeys].bytes)
			        << "Server " << sub.server << " answered a pull without keys.";
			key_count += sub.reply_header.key_count;
			value_bytes += sub.reply.parts[kValues].bytes;
			length_bytes += sub.reply.parts[kLengths].bytes;
		}
		CHECK(key_count == sent.keys.size())
		        << "A pull of " << sent.keys.size() << " keys got " << key_count << '.';
		CHECK(value_bytes % sizeof(Val) == 0) << "The servers' values are of another type.";

		size_t count = value_bytes / sizeof(Val);

		values.ResizeIfEmpty(count, endpoint_->mutex);
		CHECK(lenient ? values.storage.size() >= count : values.storage.size() == count)
		        << "A pull got " << count << " values, for an array of " << values.storage.size() << '.';
		Join(kValues, values.storage.data());
		if (lengths.wanted()) {
			lengths.ResizeIfEmpty(key_count, endpoint_->mutex);
			CHECK(lengths.storage.size() == key_count) << "A pull of " << key_count << " keys has room for "
			                                           << lengths.storage.size() << " lens.";
			CHECK(length_bytes == key_count * sizeof(int) || (lenient && !length_bytes))
			        << "A pull asked for lens, and the servers did not return one for each key.";
			Join(kLengths, lengths.storage.data());
		}
		FreeReplies();
	}
	/** Concatenate the replies in the caller's arrays. Usually they were received in the right place already. */
	void Join(Part which, void *destination)
	{
		if (subrequests_.size() == 1 && subrequests_.begin()->reply.parts[which].data == destination)
			return;

		std::vector<std::pair<char *, std::string>> misplaced;
		char *place = static_cast<char *>(destination);

		for (const Subrequest &sub : subrequests_) {
			const til_ps_part &part = sub.reply.parts[which];

			if (part.bytes && part.data != place && part.data == sub.offered.parts[which].data)
				misplaced.emplace_back(place, std::string(static_cast<char *>(part.data), part.bytes));
			place += part.bytes;
		}
		place = static_cast<char *>(destination);
		for (const Subrequest &sub : subrequests_) {
			const til_ps_part &part = sub.reply.parts[which];

			if (part.bytes && part.data != sub.offered.parts[which].data)
				std::memcpy(place, part.data, part.bytes);
			place += part.bytes;
		}
		for (const auto &piece : misplaced)
			piece.second.copy(piece.first, piece.second.size());
	}
	void FreeReplies()
	{
		for (Subrequest &sub : subrequests_) {
			for (int which = 0; which < TIL_PS_MAX_PARTS; which++) {
				if (sub.reply.parts[which].data != sub.offered.parts[which].data)
					std::free(sub.reply.parts[which].data);
			}
			sub.reply = sub.offered;
		}
	}

	Endpoint *endpoint_;
	std::function<void()> callback_;
	OneOrMore<Subrequest> subrequests_;
	Slices custom_slices_;
	std::atomic<bool> failed_{false};
	int command_;
	Kind kind_;
};

} // namespace til_lite

#endif
