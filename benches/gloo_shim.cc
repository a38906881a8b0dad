// Gloo's allreduce behind the names of mpi_shim.c. It runs over TCP, as it does in PyTorch. The ranks
// rendezvous in the folder GLOO_STORE.
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <cstdlib>

static std::shared_ptr<gloo::rendezvous::Context> context;

extern "C" {

void shim_init() {
    gloo::rendezvous::FileStore store(std::getenv("GLOO_STORE"));
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    context = std::make_shared<gloo::rendezvous::Context>(std::atoi(std::getenv("RANK")), std::atoi(std::getenv("WORLD_SIZE")));
    context->connectFullMesh(store, device);
}

void shim_finalize() { context.reset(); }

int shim_size() { return context->size; }

const char *shim_version() { return "Gloo"; }

// The first two cases: in place, and out of place.
void shim_call(int which, const float *src, float *dst, int count, int, const int *, const int *) {
    if (which > 1) std::abort();
    gloo::AllreduceOptions options(context);
    if (which == 1) options.setInput(const_cast<float *>(src), count);
    options.setOutput(dst, count);
    options.setReduceFunction(static_cast<void (*)(void *, const void *, const void *, size_t)>(&gloo::sum<float>));
    static const bool uses_bcube = std::getenv("GLOO_BCUBE");
    if (uses_bcube) options.setAlgorithm(gloo::AllreduceOptions::Algorithm::BCUBE);
    gloo::allreduce(options);
}
}
