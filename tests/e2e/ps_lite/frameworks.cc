// The ways in which MXNet and BytePS use the interface.
#include "scenario.h"

enum Command {
	kSetScale = 1,
	kStop
};

// Sums a round of pushes, and answers them together.
class SyncServer
{
public:
	SyncServer() : server_(0)
	{
		static_cast<SimpleApp *>(&server_)->set_request_handle(
		        [this](const SimpleData &command, SimpleApp *app) {
			        if (command.head == kSetScale)
				        scale_ = std::stof(command.body);
			        app->Response(command);
			        stopped = command.head == kStop;
		        });
		server_.set_request_handle(std::ref(*this));
	}
	void operator()(const KVMeta &meta, const KVPairs<float> &data, KVServer<float> *server)
	{
		if (!meta.push) {
			KVPairs<float> reply;

			reply.keys = data.keys;
			reply.lens = {weights_.size()};
			reply.vals.CopyFrom(weights_.data(), weights_.size());
			server->Response(meta, reply);
			return;
		}
		weights_.resize(data.lens[0]);
		for (size_t i = 0; i < weights_.size(); i++)
			weights_[i] += scale_ * data.vals[i];
		round_.push_back(meta);
		if (round_.size() < static_cast<size_t>(NumWorkers()))
			return;
		for (const KVMeta &push : round_)
			server->Response(push);
		round_.clear();
	}

	std::atomic<bool> stopped{false};

private:
	std::vector<float> weights_;
	std::vector<KVMeta> round_;
	float scale_ = 0;
	KVServer<float> server_;
};

static void TrainInRounds(KVWorker<float> *worker)
{
	const size_t share = 30000;
	std::vector<float> gradient(share * NumServers(), 1), weights(gradient.size());
	SArray<Key> keys;

	for (int server = 0; server < NumServers(); server++)
		keys.push_back(KeyOn(server, 3));
	for (int round = 1; round <= 5; round++) {
		auto *values = new SArray<float>(weights.data(), weights.size());
		auto *lens = new SArray<int>(keys.size(), share);
		std::atomic<bool> done(false);

		// Not waited for: it keeps its place before the push.
		worker->Request(kSetScale, "2", kServerGroup);
		worker->ZPush(keys, SArray<float>(gradient.data(), gradient.size()), *lens, 0, [&] {
			worker->ZPull(keys, values, lens, 0, [&] {
				delete values;
				delete lens;
				done = true;
			});
		});
		while (!done)
			Pause(1);
		CHECK(weights == std::vector<float>(weights.size(), 2.0F * round * NumWorkers())) << "round " << round;
		Postoffice::Get()->Barrier(worker->get_customer()->customer_id(), kWorkerGroup);
	}
}

SCENARIO(mxnet)
{
	std::string role = Environment::Get()->find("DMLC_ROLE");
	std::unique_ptr<KVWorker<float>> worker(role == "worker" ? new KVWorker<float>(0, 0) : nullptr);
	std::unique_ptr<SyncServer> server(role == "server" ? new SyncServer : nullptr);

	StartAsync(0, "mxnet");
	Postoffice::Get()->Barrier(0, kWorkerGroup + kServerGroup + kScheduler);
	if (worker) {
		TrainInRounds(worker.get());
		if (MyRank() == 0)
			worker->Wait(worker->Request(kStop, "", kServerGroup));
	}
	while (server && !server->stopped)
		Pause(1);
	Finalize(0, true);
}

static const int kSliceBytes = 100000;

// Answers pushes at once and holds the pulls, which a summing thread answers with a view of live memory.
class SummingServer
{
public:
	explicit SummingServer(int instance) : sum_(kSliceBytes), server_(0, false, instance)
	{
		SArray<Key> keys = {
		        KeyOn(Postoffice::GetServer(instance)->my_rank() / Postoffice::Get()->group_size(), 0)};

		for (int rank = 0; rank < NumWorkers(); rank++) {
			buffers_.emplace_back(kSliceBytes);
			server_.RegisterRecvBufferWithRank(rank, keys, buffers_.back());
		}
		server_.set_request_handle(std::ref(*this));
	}
	~SummingServer()
	{
		summer_.join();
	}
	void operator()(const KVMeta &meta, const KVPairs<char> &data, KVServer<char> *server)
	{
		CHECK(meta.key == data.keys[0] && meta.addr && meta.val_len >= kSliceBytes);
		if (meta.push) {
			CHECK(data.vals.data() == buffers_[Postoffice::IDtoRank(meta.sender)].data());
			CHECK(data.vals.dst_device_type_ == GPU && data.vals.dst_device_id_ == server->instance_idx_);
			pushes_.push_back(data);
			server->Response(meta);
			return;
		}
		pulls_.push_back(meta);
		if (pulls_.size() == static_cast<size_t>(NumWorkers()))
			summer_ = std::thread(&SummingServer::SumAndAnswer, this);
	}

private:
	void SumAndAnswer()
	{
		KVPairs<char> reply = pushes_[0];

		for (const KVPairs<char> &push : pushes_)
			std::transform(sum_.begin(), sum_.end(), push.vals.begin(), sum_.begin(), std::plus<char>());
		reply.vals = SArray<char>(sum_.data(), sum_.size());
		for (const KVMeta &pull : pulls_)
			server_.Response(pull, reply);
	}

	std::vector<char> sum_;
	std::vector<SArray<char>> buffers_;
	std::vector<KVPairs<char>> pushes_;
	std::vector<KVMeta> pulls_;
	std::thread summer_;
	KVServer<char> server_;
};

static void PushThenPull(int instance)
{
	KVWorker<char> worker(0, 0, instance);
	std::vector<char> slice(kSliceBytes, static_cast<char>(instance + 1));

	for (int server = 0; server < NumServers(); server++) {
		SArray<char> roomy(kSliceBytes + 1, -1);
		SArray<Key> keys = {KeyOn(server, 0)};
		SArray<int> lens = {kSliceBytes};

		worker.ZPush(keys, SArray<char>(slice.data(), slice.size(), CPU, 0, GPU, instance), lens);
		worker.Wait(worker.ZPull(keys, &roomy, &lens));
		CHECK(roomy[kSliceBytes - 1] == (instance + 1) * NumWorkers() && roomy.back() == -1);
	}
}

// Under any DMLC_GROUP_SIZE, and in the role `joint` too. Each node asks for the reverse of the launcher's rank.
SCENARIO(byteps)
{
	Node::Role role = GetRole(GetEnv("DMLC_ROLE", ""));
	int peers = GetEnv(role == Node::SERVER ? "DMLC_NUM_SERVER" : "DMLC_NUM_WORKER", 0);
	int rank = role == Node::SCHEDULER ? -1 : peers - 1 - GetEnv("DMLC_RANK", 0);
	std::vector<std::unique_ptr<SummingServer>> servers;

	StartPS(0, role, rank, true);
	CHECK_EQ(MyRank(), std::max(rank, 0));

	int instances = Postoffice::Get()->group_size();

	CHECK_EQ(instances, GetEnv("DMLC_GROUP_SIZE", 1));
	for (int i = 0; IsServer() && i < instances; i++)
		servers.emplace_back(new SummingServer(i));
	if (role == Node::WORKER || role == Node::JOINT) {
		for (int i = 0; i < instances; i++) {
			CHECK_EQ(Postoffice::GetWorker(i)->my_rank(), rank * instances + i);
			PushThenPull(i);
		}
		Postoffice::GetWorker()->Barrier(0, kWorkerGroup);
	}
	Finalize(0, role, true);
}
