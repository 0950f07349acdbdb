// The round trip of a 64-byte push-pull, through the ps-lite interface alone: it builds against dmlc/ps-lite too.
//
//   c++ -O2 ps_lite_latency.cc $(pkg-config --cflags --libs tillite-ps) -o ps_lite_latency
//   tillite run --ps-lite -w 1 -s 1 -- ./ps_lite_latency [ROUND_TRIPS]
//
// Each worker prints one line: the percentiles in nanoseconds, and how many replies were wrong.
#include "ps/ps.h"

#include <chrono>

static const size_t kFloats = 16;

// Adds the push to that worker's sums, and answers with them.
struct Summer {
	void operator()(const ps::KVMeta &meta, const ps::KVPairs<float> &data, ps::KVServer<float> *server)
	{
		ps::KVPairs<float> &reply = sums[meta.sender];

		if (reply.keys.empty()) {
			reply.keys.CopyFrom(data.keys);
			reply.vals.resize(kFloats);
		}
		for (size_t i = 0; i < kFloats; i++)
			reply.vals[i] += data.vals[i];
		server->Response(meta, reply);
	}
	std::unordered_map<int, ps::KVPairs<float>> sums;
};

static bool Measure(size_t round_trips)
{
	using Clock = std::chrono::steady_clock;
	ps::KVWorker<float> worker(0, 0);
	ps::SArray<ps::Key> keys(1);
	ps::SArray<float> up(kFloats, 1), down(kFloats, -1), sums(kFloats);
	std::vector<long long> times;
	size_t warm_up = round_trips / 10, wrong = 0;
	int expected = 0;

	times.reserve(round_trips);
	for (size_t trip = 0; trip < warm_up + round_trips; trip++) {
		// Up and down in turn, so that a float holds the sum exactly however long the run.
		const ps::SArray<float> &step = trip / 1000 % 2 ? down : up;
		Clock::time_point start = Clock::now();

		worker.Wait(worker.ZPushPull(keys, step, &sums));
		if (trip >= warm_up)
			times.push_back(
			        std::chrono::duration_cast<std::chrono::nanoseconds>(Clock::now() - start).count());
		expected += static_cast<int>(step[0]);
		wrong +=
		        std::count(sums.begin(), sums.end(), static_cast<float>(expected)) != static_cast<int>(kFloats);
	}
	std::sort(times.begin(), times.end());
	printf("p50 %lld p99 %lld p99.9 %lld wrong %zu\n", times[round_trips / 2], times[round_trips * 99 / 100],
	       times[round_trips * 999 / 1000], wrong);
	return wrong == 0;
}

int main(int argc, char **argv)
{
	long round_trips = argc > 1 ? strtol(argv[1], nullptr, 10) : 100000;
	std::unique_ptr<ps::KVServer<float>> server;

	CHECK_GT(round_trips, 0) << "usage: ps_lite_latency [ROUND_TRIPS]";
	ps::Start(0);
	if (ps::IsServer()) {
		server.reset(new ps::KVServer<float>(0));
		server->set_request_handle(Summer());
	}

	bool right = !ps::IsWorker() || Measure(round_trips);

	ps::Finalize(0);
	return right ? 0 : 1;
}
