// The stand-ins' libbkcl.so, over the simulator's NCCL.

#include <string.h>

#include <set>
#include <stdexcept>

#if __has_include(<xpu/bkcl.h>)
#include <xpu/bkcl.h>
#else
#include <bkcl.h>
#endif

#include "simulator.h"

namespace {

thread_local bool is_in_group;
thread_local std::set<int> sent_to;

BKCLResult_t result(int code) { return code == 0 ? BKCL_SUCCESS : BKCL_RUNTIME_ERROR; }

int nccl(BKCLDataType type) {
  switch (type) {
    case BKCL_UINT8: return 1;
    case BKCL_INT32: return 2;
    case BKCL_INT64: return 4;
    case BKCL_FLOAT16: return 6;
    case BKCL_FLOAT: return 7;
    case BKCL_FLOAT64: return 8;
#ifdef STAND_IN_HAS_OPTIONAL_CALLS
    case BKCL_INT8: return 0;
    case BKCL_UINT32: return 3;
    case BKCL_UINT64: return 5;
    case BKCL_BFLOAT16: return 9;
#endif
  }
  violated("an unknown data type");
}

int nccl(BKCLOp op) {
  switch (op) {
    case BKCL_ADD: return 0;
    case BKCL_PRODUCT: return 1;
    case BKCL_MAX: return 2;
    case BKCL_MIN: return 3;
#ifdef STAND_IN_HAS_OPTIONAL_CALLS
    case BKCL_AVG: return 4;
#endif
    case BKCL_NUM_OPS: break;
  }
  violated("an unknown op");
}

#define ON_DEVICE(call) (current_device(), result(call))
#define COLLECTIVE(call) (is_in_group ? violated("a collective is in a group") : void(), ON_DEVICE(call))

}  // namespace

#ifdef STAND_IN_NAMESPACE
namespace STAND_IN_NAMESPACE {
#endif

// The last byte repeats the first, so that an id that was cut short is noticed.
BKCLResult_t bkcl_get_unique_id(BKCLUniqueId* id) {
  const char* fault = getenv("SIM_FAULT");
  if (fault && !strcmp(fault, "throw")) throw std::runtime_error("simulated");
  char letters[128];
  const int code = ncclGetUniqueId(letters);
  for (int index = 0; index < BKCL_UNIQUE_ID_BYTES; index++) id->id[index] = letters[index % 64];
  id->id[BKCL_UNIQUE_ID_BYTES - 1] = letters[0];
  return code ? BKCL_SYSTEM_ERROR : BKCL_SUCCESS;
}

BKCLResult_t bkcl_init_rank(BKCLContext_t* context, int rank, int size, const BKCLUniqueId* id) {
  if (id->id[BKCL_UNIQUE_ID_BYTES - 1] != id->id[0]) violated("an id is incomplete");
  return ON_DEVICE(simBkclInit(context, id->id, 64, rank, size));
}

BKCLResult_t bkcl_destroy_context(BKCLContext_t context) { return ON_DEVICE(ncclCommDestroy(context)); }

#ifdef STAND_IN_HAS_OPTIONAL_CALLS
BKCLResult_t bkcl_comm_abort(BKCLContext_t context) { return ON_DEVICE(ncclCommAbort(context)); }
#endif

BKCLResult_t bkcl_group_start() {
  is_in_group = true;
  return result(ncclGroupStart());
}

BKCLResult_t bkcl_group_end() {
  is_in_group = false;
  sent_to.clear();
  return ON_DEVICE(ncclGroupEnd());
}

BKCLResult_t bkcl_all_reduce(BKCLContext_t context, const void* from, void* to, size_t count, BKCLDataType type,
                             BKCLOp op, XPUStream stream) {
  return COLLECTIVE(ncclAllReduce(from, to, count, nccl(type), nccl(op), context, stream));
}

BKCLResult_t bkcl_broadcast(BKCLContext_t context, const void* from, void* to, size_t count, BKCLDataType type,
                            int root, XPUStream stream) {
  return COLLECTIVE(ncclBroadcast(from, to, count, nccl(type), root, context, stream));
}

BKCLResult_t bkcl_reduce(BKCLContext_t context, const void* from, void* to, size_t count, BKCLDataType type,
                         BKCLOp op, int root, XPUStream stream) {
  if (!to) violated("a reduce has no target");
  return COLLECTIVE(ncclReduce(from, to, count, nccl(type), nccl(op), root, context, stream));
}

BKCLResult_t bkcl_all_gather(BKCLContext_t context, const void* from, size_t count, void* to, BKCLDataType type,
                             XPUStream stream) {
  return COLLECTIVE(ncclAllGather(from, to, count, nccl(type), context, stream));
}

BKCLResult_t bkcl_reduce_scatter(BKCLContext_t context, const void* from, void* to, size_t count,
                                 BKCLDataType type, BKCLOp op, XPUStream stream) {
  return COLLECTIVE(ncclReduceScatter(from, to, count, nccl(type), nccl(op), context, stream));
}

BKCLResult_t bkcl_send(BKCLContext_t context, const void* from, size_t count, int peer, BKCLDataType type,
                       XPUStream stream) {
  if (is_in_group && !sent_to.insert(peer).second) return BKCL_INVALID_ARGUMENT;
  return ON_DEVICE(ncclSend(from, count, nccl(type), peer, context, stream));
}

BKCLResult_t bkcl_recv(BKCLContext_t context, void* to, size_t count, int peer, BKCLDataType type,
                       XPUStream stream) {
  return ON_DEVICE(ncclRecv(to, count, nccl(type), peer, context, stream));
}

#ifdef STAND_IN_NAMESPACE
}
#endif
