/** @file The ps-lite interface: workers that push and pull keys with values, and servers that handle them. */
#ifndef PS_KV_APP_H_
#define PS_KV_APP_H_

#include <ps/internal/exchange.h>
#include <ps/simple_app.h>

namespace ps
{

/**
 * Requests do not block, may come from any thread, and return a timestamp to Wait() for. A request's outputs are
 * filled, then its callback runs on a library thread, then it is finished. The Z forms do not copy their inputs.
 */
template <class Val> class KVWorker : public SimpleApp
{
public:
	using Callback = std::function<void()>;
	using SlicedKVs = std::vector<std::pair<bool, KVPairs<Val>>>;
	using Slicer =
	        std::function<void(const KVPairs<Val> &send, const std::vector<Range> &ranges, SlicedKVs *sliced)>;

	explicit KVWorker(int app_id, int customer_id, int instance_idx = 0)
	    : SimpleApp(app_id, customer_id, Postoffice::GetWorker(instance_idx)), instance_idx_(instance_idx)
	{
		til_calls_servers_ = true;
	}
	/** From before customer ids; see SimpleApp. */
	explicit KVWorker(int app_id) : KVWorker(app_id, app_id)
	{
	}

	int Push(const std::vector<Key> &keys, const std::vector<Val> &vals, const std::vector<int> &lens = {},
	         int cmd = 0, const Callback &cb = nullptr, int priority = 0)
	{
		return ZPush(SArray<Key>(keys), SArray<Val>(vals), SArray<int>(lens), cmd, cb, priority);
	}
	int Pull(const std::vector<Key> &keys, std::vector<Val> *vals, std::vector<int> *lens = nullptr, int cmd = 0,
	         const Callback &cb = nullptr, int priority = 0)
	{
		auto exchange = Prepare(til_lite::kPull, SArray<Key>(keys), cmd, cb, priority);

		SetOutput(*exchange, vals, lens);
		return Launch(std::move(exchange));
	}
	int PushPull(const std::vector<Key> &keys, const std::vector<Val> &vals, std::vector<Val> *outs,
	             std::vector<int> *lens = nullptr, int cmd = 0, const Callback &cb = nullptr, int priority = 0)
	{
		auto exchange = Prepare(til_lite::kPushPull, SArray<Key>(keys), cmd, cb, priority);

		if (CHECK_NOTNULL(outs)->empty())
			outs->resize(vals.size());
		CHECK_EQ(outs->size(), vals.size());
		if (lens && lens->empty())
			lens = nullptr;
		exchange->sent.vals.CopyFrom(vals.data(), vals.size());
		if (lens)
			exchange->sent.lens.CopyFrom(lens->data(), lens->size());
		SetOutput(*exchange, outs, lens);
		return Launch(std::move(exchange));
	}

	int ZPush(const SArray<Key> &keys, const SArray<Val> &vals, const SArray<int> &lens = {}, int cmd = 0,
	          const Callback &cb = nullptr, int priority = 0)
	{
		auto exchange = Prepare(til_lite::kPush, keys, cmd, cb, priority);

		exchange->sent.vals = vals;
		exchange->sent.lens = lens;
		return Launch(std::move(exchange));
	}
	int ZPull(const SArray<Key> &keys, SArray<Val> *vals, SArray<int> *lens = nullptr, int cmd = 0,
	          const Callback &cb = nullptr, int priority = 0)
	{
		auto exchange = Prepare(til_lite::kPull, keys, cmd, cb, priority);

		SetOutput(*exchange, vals, lens);
		return Launch(std::move(exchange));
	}
	int ZPushPull(const SArray<Key> &keys, const SArray<Val> &vals, SArray<Val> *outs, SArray<int> *lens = nullptr,
	              int cmd = 0, const Callback &cb = nullptr, int priority = 0)
	{
		auto exchange = Prepare(til_lite::kPushPull, keys, cmd, cb, priority);

		exchange->sent.vals = vals;
		SetOutput(*exchange, outs, lens);
		exchange->sent.lens = exchange->lengths.storage;
		return Launch(std::move(exchange));
	}

	void set_slicer(const Slicer &slicer)
	{
		CHECK(slicer) << "The slicer is empty.";
		til_slicer_ = slicer;
	}

	int instance_idx_;

private:
	using Exchange = til_lite::Exchange<Val>;

	std::unique_ptr<Exchange> Prepare(til_lite::Kind kind, const SArray<Key> &keys, int cmd, const Callback &cb,
	                                  int priority)
	{
		std::unique_ptr<Exchange> exchange(new Exchange(til_endpoint_.get(), kind, cmd, cb));

		exchange->sent.keys = keys;
		exchange->sent.priority = priority;
		return exchange;
	}
	template <class Values, class Lengths> void SetOutput(Exchange &exchange, Values *vals, Lengths *lens)
	{
		til_lite::Lock lock(til_endpoint_->mutex, std::defer_lock);

		// An earlier pull may be giving the same containers their size.
		if (til_endpoint_->resizes_containers)
			lock.lock();
		exchange.values.SetOutput(CHECK_NOTNULL(vals));
		exchange.lengths.SetOutput(lens);
		if (exchange.values.awaits_size() || exchange.lengths.awaits_size())
			til_endpoint_->resizes_containers = true;
	}
	int Launch(std::unique_ptr<Exchange> exchange)
	{
		til_lite::Session::Guard guard;

		if (!guard.InJob())
			return -1;

		const std::vector<Range> &ranges = Postoffice::Get()->GetServerKeyRanges();

		if (til_slicer_) {
			SlicedKVs slices;

			til_slicer_(exchange->sent, ranges, &slices);
			CHECK(slices.size() <= ranges.size()) << "The slicer made more slices than there are servers.";
			exchange->SliceAs(std::move(slices));
		} else {
			exchange->SliceByRange(ranges);
		}
		return Exchange::Start(guard.ps, std::move(exchange));
	}

	Slicer til_slicer_;
};

struct KVMeta {
	int cmd;
	bool push;
	bool pull;
	int sender; /**< A node id. */
	int timestamp;
	int customer_id;
	// From the ByteDance fork.
	Key key;       /**< The first one. */
	uint64_t addr; /**< Of the worker's values, on pulls too. */
	int val_len;
	int option;
};

template <class Val> class KVServer : public SimpleApp
{
public:
	using ReqHandle = std::function<void(const KVMeta &req_meta, const KVPairs<Val> &req_data, KVServer *server)>;

	explicit KVServer(int app_id, bool is_scheduler = false, int instance_idx = 0)
	    : SimpleApp(app_id, app_id,
	                is_scheduler ? Postoffice::GetScheduler() : Postoffice::GetServer(instance_idx)),
	      instance_idx_(instance_idx)
	{
		til_lite::Session::Get().dispatcher.CountServer(1);
	}
	~KVServer() override
	{
		til_endpoint_->Close();
		til_lite::Session::Get().dispatcher.CountServer(-1);
	}

// As in ps-lite, these two hide SimpleApp's, which are reached through a SimpleApp *.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverloaded-virtual"
	/** It runs for one request at a time, may block, and may keep the arrays and answer later. */
	void set_request_handle(const ReqHandle &handle)
	{
		CHECK(handle) << "The request handle is empty.";
		til_endpoint_->mailbox->SetDataHandler([this, handle](const til_lite::Message &message) {
			KVPairs<Val> pairs = Unpack(message);

			handle(Describe(message.envelope, pairs), pairs, this);
		});
	}

	/** Once for each request, from any thread. Large arrays are held, not copied, until they have been sent. */
	void Response(const KVMeta &req, const KVPairs<Val> &res = KVPairs<Val>())
	{
		til_lite::Session::Guard guard;

		if (til_lite::RoleOfNode(req.sender) != TIL_PS_WORKER) {
			ReplyByMail(guard.ps, req, res);
			return;
		}

		til_lite::Kind kind;
		til_ps_incoming *call =
		        til_endpoint_->mailbox->TakeCall(req.sender, req.customer_id, req.timestamp, &kind);

		if (!call)
			LOG_IF(WARNING, guard.ps && !til_lite::Session::Get().leaving())
			        << "node " << req.sender << " is owed no response to request " << req.timestamp;
		else if (kind & til_lite::kPull && !res.keys.empty())
			Reply(call, res);
		else
			til_ps_reply(call, nullptr, nullptr, nullptr);
	}
#pragma GCC diagnostic pop

	/** Later pushes of keys[0] from that worker reach the handler in @p vals. */
	void RegisterRecvBuffer(int worker_id, SArray<Key> &keys, const SArray<Val> &vals,
	                        const SArray<int> & /*lens*/ = {}, int /*cmd*/ = 0)
	{
		til_lite::Lock lock(til_endpoint_->mutex);

		til_buffers_[std::make_pair(worker_id, keys.front())] = vals;
		til_has_buffers_ = true;
	}
	void RegisterRecvBufferWithRank(int worker_rank, SArray<Key> &keys, const SArray<Val> &vals,
	                                const SArray<int> &lens = {}, int cmd = 0)
	{
		RegisterRecvBuffer(Postoffice::WorkerRankToID(worker_rank), keys, vals, lens, cmd);
	}

	int instance_idx_;

private:
	template <class V> static SArray<V> View(const std::shared_ptr<til_ps_incoming> &call, til_lite::Part which)
	{
		const til_ps_part &part = call->message.parts[which];

		CHECK(part.bytes % sizeof(V) == 0)
		        << "Worker " << call->worker << " uses another type of key or value.";
		return part.bytes ? SArray<V>(call, static_cast<V *>(part.data), part.bytes / sizeof(V)) : SArray<V>();
	}
	template <class V> static SArray<V> Copy(const til_ps_part &part)
	{
		CHECK(part.bytes % sizeof(V) == 0) << "A KVWorker uses another type of key or value.";

		SArray<V> array(part.bytes / sizeof(V));

		if (part.bytes)
			std::memcpy(array.data(), part.data, part.bytes);
		return array;
	}
	KVPairs<Val> Unpack(const til_lite::Message &message)
	{
		const til_lite::Envelope &envelope = message.envelope;
		KVPairs<Val> pairs;

		if (message.call) {
			std::shared_ptr<til_ps_incoming> call(message.call, til_ps_incoming_release);

			til_ps_incoming_retain(message.call);
			View<Key>(call, til_lite::kKeys).swap(pairs.keys);
			View<Val>(call, til_lite::kValues).swap(pairs.vals);
			View<int>(call, til_lite::kLengths).swap(pairs.lens);
		} else {
			til_ps_message mailed = til_lite::MailedParts(message.body);

			pairs.keys = Copy<Key>(mailed.parts[til_lite::kKeys]);
			pairs.vals = Copy<Val>(mailed.parts[til_lite::kValues]);
			pairs.lens = Copy<int>(mailed.parts[til_lite::kLengths]);
		}
		if (til_has_buffers_ && envelope.kind & til_lite::kPush && !pairs.keys.empty())
			MoveToBuffer(envelope.sender, pairs);
		pairs.vals.src_device_type_ = static_cast<DeviceType>(envelope.source_type);
		pairs.vals.src_device_id_ = envelope.source_id;
		pairs.vals.dst_device_type_ = static_cast<DeviceType>(envelope.destination_type);
		pairs.vals.dst_device_id_ = envelope.destination_id;
		return pairs;
	}
	void MoveToBuffer(int sender, KVPairs<Val> &pairs)
	{
		til_lite::Lock lock(til_endpoint_->mutex);
		auto registered = til_buffers_.find(std::make_pair(sender, pairs.keys[0]));

		if (registered == til_buffers_.end())
			return;
		CHECK(pairs.vals.size() <= registered->second.size())
		        << "The buffer registered for key " << pairs.keys[0] << " is too small for "
		        << pairs.vals.size() << " values.";

		SArray<Val> buffer = registered->second.segment(0, pairs.vals.size());

		buffer.CopyFrom(pairs.vals);
		pairs.vals = buffer;
	}
	static KVMeta Describe(const til_lite::Envelope &envelope, const KVPairs<Val> &pairs)
	{
		KVMeta meta = {};

		meta.cmd = envelope.command;
		meta.push = (envelope.kind & til_lite::kPush) != 0;
		meta.pull = (envelope.kind & til_lite::kPull) != 0;
		meta.sender = envelope.sender;
		meta.timestamp = envelope.timestamp;
		meta.customer_id = envelope.customer;
		meta.key = pairs.keys.empty() ? 0 : pairs.keys[0];
		meta.addr = envelope.value_address;
		meta.val_len = envelope.value_count;
		return meta;
	}

	static til_ps_message Pack(const til_lite::ReplyHeader &reply_header, const KVPairs<Val> &pairs)
	{
		return {{til_lite::PartOf(&reply_header, 1),
		         {nullptr, 0},
		         til_lite::PartOf(pairs.vals.data(), pairs.vals.size()),
		         til_lite::PartOf(pairs.lens.data(), pairs.lens.size())}};
	}
	static void Reply(til_ps_incoming *call, const KVPairs<Val> &pairs)
	{
		using Held = std::pair<til_lite::ReplyHeader, KVPairs<Val>>;
		const size_t cheap_to_copy = 2048;
		til_lite::ReplyHeader reply_header = {pairs.keys.size(), pairs.keys[0]};

		if (pairs.vals.size() * sizeof(Val) + pairs.lens.size() * sizeof(int) <= cheap_to_copy) {
			til_ps_message reply = Pack(reply_header, pairs);

			til_ps_reply(call, &reply, nullptr, nullptr);
		} else {
			Held *held = new Held(reply_header, pairs);
			til_ps_message reply = Pack(held->first, held->second);

			til_ps_reply(
			        call, &reply, [](void *context) { delete static_cast<Held *>(context); }, held);
		}
	}
	void ReplyByMail(til_ps *ps, const KVMeta &req, const KVPairs<Val> &pairs)
	{
		til_lite::Session &session = til_lite::Session::Get();
		til_lite::ReplyHeader reply_header = {pairs.keys.size(), pairs.keys.empty() ? 0 : pairs.keys[0]};
		til_lite::Envelope envelope =
		        til_endpoint_->EnvelopeTo(TIL_PS_SERVER, til_lite::kReply, req.timestamp, 0);
		til_ps_message reply = !req.pull || pairs.keys.empty() ? til_ps_message{} : Pack(reply_header, pairs);

		envelope.sender = Postoffice::ServerRankToID(session.rank_as(TIL_PS_SERVER));
		envelope.customer = req.customer_id;
		if (ps && til_lite::MailParts(ps, req.sender, envelope, reply) && !session.leaving())
			session.failure.Raise(til_lite::LastError());
	}

	std::map<std::pair<int, Key>, SArray<Val>> til_buffers_;
	std::atomic<bool> til_has_buffers_{false};
};

/** One value for each key: a push adds to it, a pull reads it. */
template <class Val> struct KVServerDefaultHandle {
	void operator()(const KVMeta &req_meta, const KVPairs<Val> &req_data, KVServer<Val> *server)
	{
		size_t count = req_data.keys.size();
		KVPairs<Val> reply;

		CHECK(!req_meta.push || req_data.vals.size() == count)
		        << "The default handle takes one value for each key.";
		if (req_meta.pull) {
			reply.keys = req_data.keys;
			reply.vals.resize(count);
		}
		for (size_t i = 0; i < count; i++) {
			Val &value = store[req_data.keys[i]];

			if (req_meta.push)
				value += req_data.vals[i];
			if (req_meta.pull)
				reply.vals[i] = value;
		}
		server->Response(req_meta, reply);
	}

	std::unordered_map<Key, Val> store;
};

} // namespace ps

#endif
