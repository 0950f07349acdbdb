#include "scenario.h"

#include <sys/mman.h>

static void PushAndSum(int customer, int owner, size_t count)
{
	KVWorker<float> worker(0, customer);
	std::vector<Key> keys = SpreadKeys(count, owner);
	std::vector<float> values(count), pulled, sums;
	const int repeats = 12;

	for (size_t i = 0; i < count; i++)
		values[i] = static_cast<float>((i + owner) % 1000);
	for (int i = 0; i < repeats; i++)
		CHECK_EQ(worker.Push(keys, values), i);
	worker.Wait(worker.Pull(keys, &pulled));
	for (int i = repeats - 1; i >= 0; i--)
		worker.Wait(i);
	for (int i = 0; i < repeats; i++)
		worker.Wait(worker.PushPull(keys, values, &sums));
	CHECK(pulled.size() == count && sums.size() == count);
	for (size_t i = 0; i < count; i++)
		CHECK(pulled[i] == repeats * values[i] && sums[i] == 2 * pulled[i]) << "key " << i << " of " << count;
}

SCENARIO(default_handle)
{
	Start(0);
	Serve<float>(KVServerDefaultHandle<float>());
	if (IsWorker()) {
		PushAndSum(0, MyRank(), 1);
		PushAndSum(0, MyRank() + 10, 100);
		PushAndSum(0, MyRank() + 20, 100000);
	}
	Finalize(0);
}

// Launched with one worker process for every two of DMLC_NUM_WORKER.
SCENARIO(two_customers)
{
	auto run = [](int customer) {
		Start(customer);
		Serve<float>(KVServerDefaultHandle<float>());
		if (IsWorker()) {
			PushAndSum(customer, 2 * MyRank() + customer, 1000);
			Postoffice::Get()->Barrier(customer, kWorkerGroup);
		}
		Finalize(customer);
	};
	std::thread second;

	if (IsWorker())
		second = std::thread([run] {
			Pause(100);
			run(1);
		});
	run(0);
	if (second.joinable())
		second.join();
}

SCENARIO(late_server)
{
	Start(0);
	if (IsServer())
		Pause(6000);
	Serve<float>(KVServerDefaultHandle<float>());
	if (IsWorker())
		PushAndSum(0, MyRank(), 10);
	Finalize(0);
}

// It keeps each push's own arrays, and gives them back to the next pull from that worker.
struct Mirror {
	void operator()(const KVMeta &meta, const KVPairs<double> &data, KVServer<double> *server)
	{
		CHECK(meta.cmd == -7 && meta.sender % 2 == 1 && meta.customer_id == 0 && data.priority == 0);
		if (meta.push)
			kept[meta.sender] = data;
		CHECK(std::equal(data.keys.begin(), data.keys.end(), kept[meta.sender].keys.begin()));
		server->Response(meta, kept[meta.sender]);
	}
	std::unordered_map<int, KVPairs<double>> kept;
};

static void MirrorVariableLengths(KVWorker<double> &worker, int scale)
{
	std::vector<Key> keys;
	std::vector<int> lens, pulled_lens;
	std::vector<double> values, pulled;

	// Repeated and out of order within a server, with lengths of zero; the last server gets the most.
	for (int server = 0; server < NumServers(); server++) {
		for (Key offset : {5, 5, 2, 9}) {
			keys.push_back(KeyOn(server, offset));
			lens.push_back(offset == 2 ? 0 : (2 * server + 1) * scale * 4);
		}
	}
	for (int length : lens) {
		while (length--)
			values.push_back(static_cast<double>(values.size()) + MyRank());
	}
	worker.Push(keys, values, lens, -7);
	worker.Wait(worker.Pull(keys, &pulled, &pulled_lens, -7));
	CHECK(pulled == values && pulled_lens == lens) << "into empty vectors";
	std::fill(pulled.begin(), pulled.end(), -1);
	worker.Wait(worker.Pull(keys, &pulled, nullptr, -7));
	CHECK(pulled == values) << "into a vector with a size, where the servers' shares are unequal";

	SArray<double> in_place(values);
	SArray<int> both_ways(lens);

	worker.Wait(worker.ZPushPull(SArray<Key>(keys), in_place, &in_place, &both_ways, -7));
	CHECK(std::equal(values.begin(), values.end(), in_place.begin()) && both_ways[2] == 0);
}

SCENARIO(variable_lengths)
{
	Start(0);
	Serve<double>(Mirror());
	if (IsWorker()) {
		KVWorker<double> worker(0, 0);

		for (int scale : {0, 1, 100, 20000})
			MirrorVariableLengths(worker, scale);
		CHECK(IsFatal([&] { worker.Push({kMaxKey}, {1.0}); }));
		CHECK(IsFatal([&] { worker.Push({1, 2}, {1.0}); }));
	}
	Finalize(0);
}

SCENARIO(zero_copy)
{
	const size_t bytes = 300001;

	Start(0);
	Serve<char>([](const KVMeta &meta, const KVPairs<char> &data, KVServer<char> *server) {
		static std::unordered_map<Key, KVPairs<char>> kept;

		if (meta.push)
			kept[data.keys[0]] = data;
		server->Response(meta, kept[data.keys[0]]);
	});
	if (IsWorker()) {
		KVWorker<char> worker(0, 0);
		auto *mapping = static_cast<char *>(
		        mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
		SArray<Key> keys = {KeyOn(NumServers() - 1, MyRank())};
		char on_stack[bytes] = {};
		int timestamp, length = 0;
		bool called = false;

		memset(mapping, 'm', bytes + 1);
		worker.Wait(worker.ZPush(keys, SArray<char>(mapping + 1, bytes), {bytes}));
		munmap(mapping, bytes + 1);
		{
			std::unique_ptr<SArray<char>> values(new SArray<char>(on_stack, bytes));
			SArray<int> lens(&length, 1);
			std::thread::id caller = std::this_thread::get_id();

			timestamp = worker.ZPull(keys, values.get(), &lens, 0, [&, caller] {
				CHECK(on_stack[bytes - 1] == 'm' && length == bytes) << "outputs come first";
				CHECK(std::this_thread::get_id() != caller);
				Pause(20);
				called = true;
			});
		}
		worker.Wait(timestamp);
		CHECK(called) << "the callback comes before Wait returns";
		worker.Push({}, {}, {}, 0, [&called] { called = false; });
		CHECK(!called) << "a request with no keys ends inside the call";
	}
	Finalize(0);
}

SCENARIO(callbacks_and_threads)
{
	Start(0);
	Serve<int>(KVServerDefaultHandle<int>());
	if (IsWorker()) {
		KVWorker<int> worker(0, 0);
		std::vector<Key> keys = SpreadKeys(3, MyRank());
		std::vector<int> ones(3, 1), sums;
		std::vector<std::thread> threads;
		std::atomic<int> chained(0);
		int unlocked_count = 0;
		std::function<void()> again = [&] {
			if (++chained < 100)
				worker.Push(keys, ones, {}, 0, again);
		};

		worker.Push(keys, ones, {}, 0, again);
		while (chained < 100)
			Pause(1);
		while (threads.size() < 4)
			threads.emplace_back([&] {
				for (int i = 0; i < 100; i++)
					worker.Wait(worker.Push(keys, ones, {}, 0, [&] { unlocked_count++; }));
			});
		for (std::thread &thread : threads)
			thread.join();
		worker.Wait(worker.Pull(keys, &sums));
		CHECK(sums == std::vector<int>(3, 500) && unlocked_count == 400);
	}
	Finalize(0);
}

SCENARIO(custom_slicer)
{
	Start(0);
	Serve<int>([](const KVMeta &meta, const KVPairs<int> &data, KVServer<int> *server) {
		KVPairs<int> reply;

		reply.keys = data.keys;
		reply.vals.resize(data.keys.size(), MyRank());
		server->Response(meta, reply);
	});
	if (IsWorker()) {
		KVWorker<int> worker(0, 0);
		std::vector<int> answered_by;

		worker.set_slicer([](const KVPairs<int> &send, const std::vector<Range> &ranges,
		                     KVWorker<int>::SlicedKVs *slices) {
			slices->resize(ranges.size());
			for (size_t i = 0; i < ranges.size(); i++) {
				(*slices)[ranges.size() - 1 - i].first = true;
				(*slices)[ranges.size() - 1 - i].second.keys = send.keys.segment(i, i + 1);
			}
		});
		worker.Wait(worker.Pull(SpreadKeys(NumServers(), 0), &answered_by));
		for (int i = 0; i < NumServers(); i++)
			CHECK_EQ(answered_by[i], NumServers() - 1 - i) << "replies are joined by their first key";
	}
	Finalize(0);
}

// App 0's handler blocks until app 1's is reached, by when the other requests have queued behind it.
SCENARIO(priorities)
{
	std::atomic<bool> blocked(false), released(false);
	std::vector<int> order;

	Start(0);
	if (IsServer()) {
		KVServer<int> slow(0), gate(1);

		slow.set_request_handle([&](const KVMeta &meta, const KVPairs<int> &, KVServer<int> *server) {
			for (blocked = true; !released;)
				Pause(1);
			order.push_back(meta.cmd);
			server->Response(meta);
		});
		gate.set_request_handle([&](const KVMeta &meta, const KVPairs<int> &, KVServer<int> *server) {
			while (!blocked)
				Pause(1);
			released = meta.cmd;
			server->Response(meta);
		});
		Postoffice::Get()->Barrier(0, kServerGroup + kWorkerGroup);
		Finalize(0);
		CHECK(MyRank() > 0 || order == std::vector<int>({0, 3, 2, 5, 4, 1})) << SArray<int>(order);
		return;
	}
	if (IsWorker())
		Postoffice::Get()->Barrier(0, kServerGroup + kWorkerGroup);
	if (IsWorker() && MyRank() == 0) {
		KVWorker<int> worker(0, 0), gate(1, 0);
		int command = 0;

		worker.Push({1}, {1}, {}, command++);
		gate.Wait(gate.Push({1}, {1}, {}, false));
		for (int priority : {-4, 2, 9, 0, 2})
			worker.Push({1}, {1}, {}, command++, nullptr, priority);
		gate.Wait(gate.Push({1}, {1}, {}, true));
		worker.Wait(1);
	}
	Finalize(0);
}

// The replies come last first, from another thread, once far more requests are held than any window has room for.
SCENARIO(held_requests)
{
	const int count = 5000;
	std::vector<KVMeta> held;
	std::thread replier;

	Start(0);
	Serve<int>([&](const KVMeta &meta, const KVPairs<int> &, KVServer<int> *server) {
		held.push_back(meta);
		if (held.size() < static_cast<size_t>(count) * NumWorkers())
			return;
		replier = std::thread([&held, server] {
			for (auto one = held.rbegin(); one != held.rend(); ++one) {
				KVPairs<int> reply;

				reply.keys = {one->key};
				reply.vals = {one->timestamp};
				server->Response(*one, reply);
			}
		});
	});
	if (IsWorker()) {
		KVWorker<int> worker(0, 0);
		std::vector<std::vector<int>> results(count);

		for (std::vector<int> &result : results)
			worker.Pull({0}, &result);
		for (int i = 0; i < count; i++) {
			worker.Wait(i);
			CHECK_EQ(results[i].at(0), i);
		}
	}
	Finalize(0);
	if (replier.joinable())
		replier.join();
}
