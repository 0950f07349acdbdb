// What ps-lite's smaller public programs do, and its own tests do not.
#include "scenario.h"

#include <fstream>

SCENARIO(without_customer_ids)
{
	std::atomic<int> commands(0);
	bool exited = false;

	Serve<float>(KVServerDefaultHandle<float>(), 2);
	Start();

	SimpleApp app(5);

	app.set_request_handle([&](const SimpleData &request, SimpleApp *self) {
		commands++;
		self->Response(request);
	});
	if (IsScheduler())
		app.Wait(app.Request(0, "", kServerGroup + kWorkerGroup));
	if (IsWorker()) {
		KVWorker<float> worker(2);
		std::vector<float> sum;

		worker.Wait(worker.Push({1}, {1}));
		Postoffice::Get()->Barrier(kWorkerGroup);
		worker.Wait(worker.Pull({1}, &sum));
		CHECK_EQ(sum[0], NumWorkers());
	}
	Finalize();
	CHECK_EQ(commands, IsScheduler() ? 0 : 1);

	RegisterExitCallback([&exited] { exited = true; });
	StartAsync("name");
	Postoffice::Get()->Barrier(kScheduler + kServerGroup + kWorkerGroup);
	Finalize(true);
	CHECK(exited) << "Finalize(true) asks for a barrier, and does not name customer 1";
}

SCENARIO(one_customer_that_is_not_0)
{
	const size_t customer = IsWorker() ? 7 : 1;
	KVServerDefaultHandle<int> store;
	int saved = -1;

	Start(customer);

	KVServer<int> server(0);

	server.set_request_handle(std::ref(store));
	RegisterExitCallback([&] { saved = store.store[1]; });
	if (IsWorker()) {
		KVWorker<int> worker(0, customer);

		worker.Wait(worker.Push({1}, {5}));
	}

	int expected = IsServer() && MyRank() == 0 ? 5 * NumWorkers() : 0;

	Finalize(customer);
	CHECK(saved == expected && NumWorkers() == 0) << saved;
}

// Launched with one worker process for every two of DMLC_NUM_WORKER.
SCENARIO(two_customers_that_are_not_0)
{
	std::atomic<int> exits(0);
	auto run = [](int customer) {
		Start(customer);
		if (IsWorker()) {
			KVWorker<int> worker(0, customer);

			Pause(customer == 2 ? 200 : 0);
			worker.Wait(worker.Push({1}, {5}));
		}
		Finalize(customer);
	};
	std::thread second;

	Serve<int>(KVServerDefaultHandle<int>());
	RegisterExitCallback([&exits] { exits++; });
	if (IsWorker())
		second = std::thread(run, 2);
	run(1);
	if (second.joinable())
		second.join();
	CHECK_EQ(exits, 1);
}

SCENARIO(the_scheduler_pushes_and_pulls)
{
	const size_t count = 100000;
	const int everyone = kScheduler + kServerGroup + kWorkerGroup;

	Start(0);
	Serve<float>(KVServerDefaultHandle<float>());

	std::vector<Key> keys = SpreadKeys(count, 0);
	std::vector<float> values(count), pulled, sums(count);
	std::unique_ptr<KVWorker<float>> worker(IsServer() ? nullptr : new KVWorker<float>(0, 0));
	std::atomic<bool> called_back(false);

	for (size_t i = 0; i < count; i++)
		values[i] = static_cast<float>(i % 1000);
	if (IsWorker())
		worker->Wait(worker->Push(keys, values));
	Postoffice::Get()->Barrier(0, everyone);
	if (IsScheduler()) {
		worker->Push(keys, values);
		worker->Wait(worker->Pull(keys, &pulled, nullptr, 0, [&] { called_back = true; }));
		worker->Wait(worker->PushPull(keys, values, &sums));
		CHECK(called_back && pulled.size() == count);
		for (size_t i = 0; i < count; i++)
			CHECK(pulled[i] == (NumWorkers() + 1) * values[i] && sums[i] == pulled[i] + values[i]) << i;
	}
	Finalize(0);
}

// A server holds the scheduler's push, and answers it and the next pull with the push's own arrays.
SCENARIO(the_scheduler_sends_lengths)
{
	KVMeta held = {};
	KVPairs<double> kept;

	Start(0);
	Serve<double>([&](const KVMeta &meta, const KVPairs<double> &data, KVServer<double> *server) {
		CHECK(meta.sender == kScheduler && meta.customer_id == 3 && meta.cmd == 9);
		if (meta.push) {
			held = meta;
			kept = data;
			return;
		}
		server->Response(meta, kept);
		server->Response(held);
	});

	KVWorker<double> worker(IsServer() ? 1 : 0, 3);

	if (IsScheduler()) {
		const std::vector<double> values = {1, 2, 3};
		const std::vector<int> lens = {2, 0, 1};
		std::vector<double> pulled;
		std::vector<int> pulled_lens;
		int push = worker.Push({1, 2, 3}, values, lens, 9);

		worker.Wait(worker.Pull({1, 2, 3}, &pulled, &pulled_lens, 9));
		worker.Wait(push);
		CHECK(pulled == values && pulled_lens == lens);
		// Never answered, which must not hold up Finalize.
		worker.Push({1}, {1}, {}, 9);
	}
	Finalize(0);
}

// The servers never answer. They leave as soon as they can if HASTY is set.
SCENARIO(the_scheduler_is_not_answered)
{
	Start(0);
	Serve<int>([](const KVMeta &, const KVPairs<int> &, KVServer<int> *) {});
	if (IsScheduler()) {
		KVWorker<int> worker(0, 0);

		worker.Wait(worker.Push({1}, {5}));
	}
	Finalize(0, !GetEnv("HASTY", 0));
}

SCENARIO(a_worker_forgets_to_finalize)
{
	Start(0);
	if (!IsWorker() || MyRank() != 0)
		Finalize(0);
}

SCENARIO(the_scheduler_is_answered_late)
{
	Start(0);
	Serve<int>([](const KVMeta &request, const KVPairs<int> &, KVServer<int> *server) {
		LL << "holding";
		while (!std::ifstream(GetEnv("ANSWER_FILE", "")))
			Pause(10);
		server->Response(request);
	});
	if (IsScheduler()) {
		KVWorker<int> worker(0, 0);

		worker.Wait(worker.Push({1}, {5}));
	}
	Finalize(0);
}

// Worker 0 does, unless it is a replacement. Each worker process has CUSTOMERS threads.
SCENARIO(a_worker_crashes)
{
	std::vector<std::thread> customers;

	for (int id = 1; IsWorker() && id < GetEnv("CUSTOMERS", 1); id++)
		customers.emplace_back([id] {
			Start(id);
			Finalize(id);
		});
	Start(0);
	if (IsWorker() && MyRank() == 0 && !Postoffice::Get()->is_recovery())
		std::_Exit(9);
	Finalize(0);
	for (std::thread &customer : customers)
		customer.join();
}
