#include "systems/gloo_pair.h"

#include <cerrno>
#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/rendezvous/prefix_store.h>
#include <gloo/transport/tcp/device.h>

namespace
{

// Busy-polling pairs block in write, so two that both send more than a socket holds would wait for ever.
constexpr size_t busy_polling_limit = 256 << 10;

// Never destroyed, as a pair's destructor races with the other worker's exit.
struct Mesh {
	std::shared_ptr<gloo::Context> contexts[GLOO_VARIANTS];
	std::unique_ptr<gloo::Algorithm> algorithms[GLOO_VARIANTS];
	gloo::ReductionFunction<float> sum;
} * mesh;

void reduce_as_pytorch(float *values, size_t count)
{
	gloo::AllreduceOptions options(mesh->contexts[GLOO_AS_PYTORCH]);

	options.setOutput(values, count);
	options.setReduceFunction([](void *out, const void *first, const void *second, size_t n) {
		mesh->sum.call(static_cast<float *>(out), static_cast<const float *>(out == first ? second : first), n);
	});
	gloo::allreduce(options);
}

std::unique_ptr<gloo::Algorithm> make_algorithm(gloo_variant variant, float *values, size_t count)
{
	const auto &context = mesh->contexts[variant];
	std::vector<float *> buffers{values};

	if (variant == GLOO_HALVING_DOUBLING)
		return std::make_unique<gloo::AllreduceHalvingDoubling<float>>(context, buffers, count, &mesh->sum);
	context->getPair(1 - context->rank)->setSync(true, true);
	return std::make_unique<gloo::AllreduceRing<float>>(context, buffers, count, &mesh->sum);
}

} // namespace

int gloo_pair_connect(const char *folder, unsigned rank, void (*add)(float *sum, const float *more, size_t count))
try {
	gloo::transport::tcp::attr loopback;
	gloo::rendezvous::FileStore files(folder);

	loopback.hostname = "127.0.0.1";
	auto device = gloo::transport::tcp::CreateDevice(loopback);

	mesh = new Mesh{{}, {}, {gloo::SUM, add}};
	for (int variant = 0; variant < GLOO_VARIANTS; variant++) {
		auto context = std::make_shared<gloo::rendezvous::Context>(rank, 2);
		gloo::rendezvous::PrefixStore store(std::to_string(variant), files);

		context->connectFullMesh(store, device);
		mesh->contexts[variant] = context;
	}
	return 0;
} catch (const std::exception &error) {
	return til_fail(-EIO, "%s", error.what());
}

int gloo_pair_allreduce(gloo_variant variant, float *values, size_t count)
try {
	if (variant == GLOO_AS_PYTORCH ||
	    (variant == GLOO_BUSY_POLLING && count * sizeof(float) > busy_polling_limit)) {
		reduce_as_pytorch(values, count);
		return 0;
	}
	if (!mesh->algorithms[variant])
		mesh->algorithms[variant] = make_algorithm(variant, values, count);
	mesh->algorithms[variant]->run();
	return 0;
} catch (const std::exception &error) {
	return til_fail(-EIO, "%s", error.what());
}
