// A ps-lite program: every worker adds to a key on each server.
//
//   c++ ps_lite_sum.cc $(pkg-config --cflags --libs tillite-ps) -o ps_lite_sum
//   tillite run --ps-lite -w 2 -s 2 -- ./ps_lite_sum
#include "ps/ps.h"

static void work()
{
	ps::KVWorker<float> worker(0, 0);
	std::vector<ps::Key> keys;
	std::vector<float> sums;

	for (const ps::Range &range : ps::Postoffice::Get()->GetServerKeyRanges())
		keys.push_back(range.begin());
	worker.Wait(worker.Push(keys, std::vector<float>(keys.size(), 1.5F)));
	ps::Postoffice::Get()->Barrier(0, ps::kWorkerGroup);
	worker.Wait(worker.Pull(keys, &sums));
	if (ps::MyRank() == 0)
		std::cout << "sums " << ps::SArray<float>(sums) << std::endl;
}

int main()
{
	std::unique_ptr<ps::KVServer<float>> server;

	ps::Start(0);
	if (ps::IsServer()) {
		server.reset(new ps::KVServer<float>(0));
		server->set_request_handle(ps::KVServerDefaultHandle<float>());
	}
	if (ps::IsWorker())
		work();
	ps::Finalize(0);
}
