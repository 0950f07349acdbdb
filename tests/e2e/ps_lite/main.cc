#include "scenario.h"

// Names that real programs define beside `using namespace ps`.
int num, mem_map, is_server, IPC, DIVUP, ROUNDUP;
enum MODE {
	ANY_MODE
};

static std::unordered_map<std::string, void (*)()> &Scenarios()
{
	static std::unordered_map<std::string, void (*)()> scenarios;
	return scenarios;
}

bool Register(const char *name, void (*run)())
{
	return Scenarios().emplace(name, run).second;
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2) << "usage: ps-lite-scenarios NAME";
	Scenarios().at(argv[1])();
	printf("%s passed\n", GetEnv("DMLC_ROLE", "alone"));
	return num + mem_map + is_server + IPC + DIVUP + ROUNDUP;
}

SCENARIO(arrays)
{
	SArray<int> whole = {1.0, 2.0, 3.0, 4.0}, alias = whole, middle = whole.segment(1, 3);

	middle.CopyFrom(SArray<int>{20, 30});
	CHECK(alias[1] == 20 && alias[2] == 30) << "copying into a segment writes to its parent";
	middle.push_back(40);
	CHECK(whole.back() == 4 && middle.size() == 3) << "growing moves this view alone";
	middle.append(middle);
	CHECK_EQ(DebugStr(middle.data(), 6), "[6]: 20 30 40 20 30 40 ");
	CHECK_EQ(DebugStr(middle.data(), 6, 1), "[6]: 20 ... 40 ");
	whole.resize(2);
	whole.resize(3, 9);
	CHECK(whole.data() == alias.data() && alias[2] == 9) << "within its capacity the storage stays";

	SArray<char> bytes(alias);

	CHECK(bytes.size() == 16 && static_cast<void *>(bytes.data()) == alias.data());
	CHECK(IsFatal([&] { return SArray<int>(bytes.segment(0, 5)); }));
	CHECK(IsFatal([&] { return bytes.segment(3, 17); }));
	CHECK(IsFatal([] { return SArray<int>().front(); }));

	auto shared = std::make_shared<std::vector<int>>(std::vector<int>{1, 3, 5, 7});
	Range found = FindRange(SArray<int>(shared), 3, 7);

	CHECK(SArray<int>(shared).data() == shared->data() && SArray<int>(*shared).data() != shared->data());
	CHECK(found.begin() == 1 && found.end() == 3 && FindRange(SArray<int>(shared), 7, 3).size() == 0);

	int freed = 0;

	alias.reset(
	        &freed, 1, [&freed](void *) { freed++; }, GPU, 1, CPU, 2);
	bytes = alias.segment(0, 1);
	alias.clear();
	CHECK(freed == 0 && bytes.src_device_type_ == GPU && bytes.dst_device_id_ == 2);
	bytes.clear();
	bytes.pop_back();
	CHECK(freed == 1 && bytes.empty());
}

SCENARIO(macros)
{
	std::unordered_map<int, int> map{{1, 2}};
	std::string text = "four", message;
	int evaluated = 0, four = 4;

	CHECK_NE(map.find(1), map.end()) << evaluated++;
#ifdef __clang__
#pragma clang diagnostic ignored "-Wsign-compare"
#endif
	CHECK_EQ(text.size(), four);
	CHECK_EQ(CHECK_NOTNULL(&text + evaluated++)->size(), 4);
	LOG_IF(FATAL, four == 5) << evaluated++;
	PS_VLOG(1) << evaluated++;
	if (four == 5)
		CHECK(false);
	else
		evaluated++;
	CHECK_EQ(evaluated, 2);
	CHECK(IsFatal([] { CHECK_NOTNULL(static_cast<int *>(nullptr)); }));
	CHECK(IsFatal([] { DCHECK_LT(2, 1); }));
	try {
		CHECK_GT(four, 5) << "why";
	} catch (const std::runtime_error &error) {
		message = error.what();
	}
	CHECK(message.find("main.cc:") != std::string::npos && message.find("why") != std::string::npos) << message;
	LL << "an error is not fatal";

	Environment::Init({{"HOME", "12 here"}});
	CHECK(GetEnv("HOME", 0) == 12 && GetEnv("NO_SUCH_NAME", 7) == 7 && !Environment::Get()->find("NO_SUCH_NAME"));
}

SCENARIO(topology)
{
	Postoffice *office = Postoffice::Get();

	Start(0);
	CHECK(NumWorkers() == GetEnv("DMLC_NUM_WORKER", 0) && NumServers() == GetEnv("DMLC_NUM_SERVER", 0));
	CHECK_EQ(GetEnv("DMLC_RANK", -1), MyRank());
	CHECK_EQ(office->role_str(), GetEnv("DMLC_ROLE", ""));
	CHECK(!office->is_recovery() && office->GetDeadNodes(1).empty());

	const Key widths[] = {0, 0xffffffffffffffff, 0x7fffffffffffffff, 0x5555555555555555};
	const std::vector<int> &everyone = office->GetNodeIDs(kScheduler + kServerGroup + kWorkerGroup);

	for (int i = 0; i < NumServers(); i++) {
		CHECK_EQ(office->GetServerKeyRanges()[i].begin(), widths[NumServers()] * i);
		CHECK_EQ(office->GetServerKeyRanges()[i].size(), widths[NumServers()]);
	}
	CHECK(everyone.front() == 9 && everyone[NumWorkers()] == 8 && everyone.back() == 1);
	CHECK(IsFatal([=] { office->GetNodeIDs(99); }));
	if (IsWorker())
		office->Barrier(0, kWorkerGroup);
	if (IsScheduler())
		CHECK(IsFatal([=] { office->Barrier(0, kWorkerGroup + kServerGroup); }));
	else
		office->Barrier(0, kWorkerGroup + kServerGroup);
	printf("%s %d\n", office->role_str().c_str(), MyRank());

	int calls = 0;

	RegisterExitCallback([&calls] { calls += 10; });
	RegisterExitCallback([&calls] { calls++; });
	Finalize(0);
	CHECK(calls == 1 && NumWorkers() == 0 && NumServers() == 0);
}

SCENARIO(commands_to_everyone)
{
	std::atomic<int> heard(0), answers(0);
	const std::string binary("a\0b", 3);

	Start(0);

	SimpleApp app(0, 0);
	int nodes = NumWorkers() + NumServers() + 1;

	if (!IsScheduler())
		Pause(100);
	app.set_request_handle([&](const SimpleData &request, SimpleApp *self) {
		CHECK(request.head == heard && request.body == binary && request.sender == kScheduler);
		self->Response(request, request.body + "!");
		heard++;
	});
	app.set_response_handle([&](const SimpleData &response, SimpleApp *) {
		CHECK(response.body == binary + "!" && response.head == response.timestamp);
		answers++;
	});
	if (IsScheduler()) {
		for (int i = 0; i < 100; i++)
			CHECK_EQ(app.Request(i, binary, kScheduler + kServerGroup + kWorkerGroup), i);
		app.Wait(99);
		CHECK_EQ(answers, 100 * nodes);
	}
	CHECK(IsFatal([] { SimpleApp twin(0, 0); }));
	Finalize(0);
	CHECK_EQ(heard, 100);
}

SCENARIO(commands_without_a_handler)
{
	Start(0);

	SimpleApp app(3, 3);
	int answers = 0;

	app.set_response_handle([&](const SimpleData &response, SimpleApp *) { answers += response.body.empty(); });
	if (IsWorker()) {
		app.Wait(app.Request(1, std::string(3 << 20, 'x'), kServerGroup + kWorkerGroup));
		CHECK_EQ(answers, NumServers() + NumWorkers());
	}
	Finalize(0);
}

SCENARIO(start_twice)
{
	for (int round = 0; round < 2; round++) {
		Start(0);
		Serve<int>(KVServerDefaultHandle<int>());
		if (IsWorker()) {
			KVWorker<int> worker(0, 0);
			std::vector<int> sums;

			worker.Wait(worker.PushPull(SpreadKeys(1, MyRank()), {5}, &sums));
			CHECK_EQ(sums[0], 5);
		}
		Finalize(0);
	}
}

SCENARIO(finalize_without_a_barrier)
{
	Start(0);
	Serve<int>(KVServerDefaultHandle<int>());
	if (IsWorker()) {
		KVWorker<int> worker(0, 0);

		Pause(100);
		worker.Wait(worker.Push({1}, {5}));
	}
	// As BytePS does: the workers just leave.
	Finalize(0, !IsWorker());
}

SCENARIO(finalize_with_open_requests)
{
	int pushes = 0;

	Start(0);
	Serve<char>([&pushes](const KVMeta &, const KVPairs<char> &, KVServer<char> *) { pushes++; });

	KVWorker<char> worker(1, 1);

	if (IsWorker()) {
		KVWorker<char> never_answered(0, 0);

		never_answered.ZPush({KeyOn(0, 0)}, SArray<char>(8 << 20));
		worker.Push({KeyOn(0, 0)}, {'x'});
	}

	int expected = IsServer() && MyRank() == 0 ? NumWorkers() : 0;

	Finalize(0);
	CHECK_EQ(pushes, expected);
}

SCENARIO(a_server_dies)
{
	Start(0);
	Serve<int>([](const KVMeta &, const KVPairs<int> &, KVServer<int> *) { std::_Exit(9); });
	if (IsWorker()) {
		KVWorker<int> worker(0, 0);

		// Worker 1 counts on its callback, and is never inside the library to be told.
		if (MyRank() == 1)
			Pause(60000);
		worker.Wait(worker.Push({1}, {5}));
	}
	Finalize(0);
}

// Worker 0 dies, and the test starts its replacement once the scheduler has missed it.
SCENARIO(recovery)
{
	Postoffice *office = Postoffice::Get();

	Start(0);
	Serve<int>(KVServerDefaultHandle<int>());
	if (IsWorker() && MyRank() == 0) {
		KVWorker<int> worker(0, 0);
		std::vector<int> sums;

		worker.Wait(worker.PushPull({1}, {5}, &sums));
		if (!office->is_recovery())
			std::_Exit(0);
		CHECK_EQ(sums[0], 10);
	}
	if (IsScheduler()) {
		while (office->GetDeadNodes(1) != std::vector<int>{Postoffice::WorkerRankToID(0)})
			Pause(10);
		LL << "missed";
	}
	Finalize(0);
}
