// leancomm's shim for Kunlun's XPU runtime and BKCL. `leancomm xpu-shim` compiles it.
//
// The SDK's enum values, the size of its id and its linkage are not public, and may differ between
// its versions. So they all come from the headers at hand, and leancomm sees only the C table at the
// end of this file. table.rs mirrors that table.

#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <chrono>

#include <xpu/runtime.h>
// Never as xpu/bkcl.h, which might find another SDK's.
#include <bkcl.h>

// Hidden, so that no name here can clash with the application's or stand in for the SDK's.
#pragma GCC visibility push(hidden)
namespace leancomm {

enum Type : int { F16, BF16, F32, F64, I8, U8, I32, U32, I64, U64, TYPES };
enum Op : int { SUM, PROD, MIN, MAX, AVG, OPS };
enum Function : int { ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, SEND, RECV };
enum Direction : int { UPLOAD, DOWNLOAD, WITHIN };

// Each function returns 0, or a code of the SDK's less its code for success, or one of these.
const int THREW = INT32_MIN;
const int LACKING = INT32_MIN + 1;

// An exception must not unwind into Rust.
template <class Call> int guarded(long success, Call call) {
  try {
    return static_cast<int>(static_cast<long>(call()) - success);
  } catch (...) {
    return THREW;
  }
}
#define XPU(call) leancomm::guarded(XPU_SUCCESS, [&] { return call; })
#define BKCL(call) leancomm::guarded(BKCL_SUCCESS, [&] { return call; })

// An enumerator or a function that the SDK may lack. Of each pair of overloads the first is chosen
// if it compiles.
template <class Enum> struct Member {
  bool is_there;
  Enum value;
};
#define OPTIONAL_MEMBER(NAME)                                                                      \
  template <class Enum> constexpr auto find_##NAME(int) -> decltype(Enum::NAME, Member<Enum>()) {  \
    return {true, Enum::NAME};                                                                     \
  }                                                                                                \
  template <class Enum> constexpr Member<Enum> find_##NAME(long) { return {false, Enum()}; }
#define OPTIONAL_FUNCTION(NAME)                                                                    \
  template <class... Args> auto try_##NAME(int, Args... args) -> decltype(NAME(args...)) {         \
    return NAME(args...);                                                                          \
  }                                                                                                \
  template <class... Args> int try_##NAME(long, Args...) { return LACKING; }                       \
  template <class... Args>                                                                         \
  constexpr auto has_##NAME(int, Args... args) -> decltype(NAME(args...), true) { return true; }   \
  template <class... Args> constexpr bool has_##NAME(long, Args...) { return false; }

OPTIONAL_MEMBER(BKCL_FLOAT16)
OPTIONAL_MEMBER(BKCL_BFLOAT16)
OPTIONAL_MEMBER(BKCL_FLOAT64)
OPTIONAL_MEMBER(BKCL_INT8)
OPTIONAL_MEMBER(BKCL_INT32)
OPTIONAL_MEMBER(BKCL_UINT32)
OPTIONAL_MEMBER(BKCL_INT64)
OPTIONAL_MEMBER(BKCL_UINT64)
OPTIONAL_MEMBER(BKCL_PRODUCT)
OPTIONAL_MEMBER(BKCL_MIN)
OPTIONAL_MEMBER(BKCL_MAX)
OPTIONAL_MEMBER(BKCL_AVG)
OPTIONAL_MEMBER(BKCL_INVALID_ARGUMENT)
OPTIONAL_MEMBER(BKCL_RUNTIME_ERROR)
OPTIONAL_MEMBER(BKCL_SYSTEM_ERROR)
OPTIONAL_MEMBER(BKCL_INTERNAL_ERROR)
OPTIONAL_MEMBER(XPUATTR_PCI_ADDRESS)
OPTIONAL_MEMBER(XPUATTR_ONBOARDID)
OPTIONAL_MEMBER(XPUERR_TIMEOUT)
OPTIONAL_MEMBER(XPUERR_INTERRUPTED)
OPTIONAL_FUNCTION(xpu_event_query)
OPTIONAL_FUNCTION(xpu_memcpy_async)
OPTIONAL_FUNCTION(bkcl_comm_abort)

template <class Code> auto xpu_text(Code code, int) -> decltype(xpu_strerror(code)) { return xpu_strerror(code); }
template <class Code> const char* xpu_text(Code, long) { return nullptr; }

// In the order of `Type` and of `Op`.
constexpr Member<BKCLDataType> types[TYPES] = {
    find_BKCL_FLOAT16<BKCLDataType>(0), find_BKCL_BFLOAT16<BKCLDataType>(0),
    {true, BKCLDataType::BKCL_FLOAT},   find_BKCL_FLOAT64<BKCLDataType>(0),
    find_BKCL_INT8<BKCLDataType>(0),    {true, BKCLDataType::BKCL_UINT8},
    find_BKCL_INT32<BKCLDataType>(0),   find_BKCL_UINT32<BKCLDataType>(0),
    find_BKCL_INT64<BKCLDataType>(0),   find_BKCL_UINT64<BKCLDataType>(0),
};
constexpr Member<BKCLOp> ops[OPS] = {
    {true, BKCLOp::BKCL_ADD}, find_BKCL_PRODUCT<BKCLOp>(0), find_BKCL_MIN<BKCLOp>(0),
    find_BKCL_MAX<BKCLOp>(0), find_BKCL_AVG<BKCLOp>(0),
};

template <class Enum> constexpr uint32_t mask_of(const Member<Enum>* members, int count) {
  return count == 0 ? 0 : uint32_t(members->is_there) | mask_of(members + 1, count - 1) << 1;
}

const char* runtime_error(int code) { return xpu_text(code + static_cast<int>(XPU_SUCCESS), 0); }

const char* library_error(int code) {
#define NAME_OF(NAME)                                                                              \
  if (find_##NAME<BKCLResult_t>(0).is_there && BKCL(find_##NAME<BKCLResult_t>(0).value) == code) return #NAME;
  NAME_OF(BKCL_INVALID_ARGUMENT)
  NAME_OF(BKCL_RUNTIME_ERROR)
  NAME_OF(BKCL_SYSTEM_ERROR)
  NAME_OF(BKCL_INTERNAL_ERROR)
  return nullptr;
}

int device_count(int* count) { return XPU(xpu_device_count(count)); }
int current_device(int* device) { return XPU(xpu_current_device(device)); }
int set_device(int device) { return XPU(xpu_set_device(device)); }

int attribute(Member<XPUDeviceAttr> which, int device, uint64_t* value) {
  return which.is_there ? XPU(xpu_device_get_attr(value, which.value, device)) : LACKING;
}
int pci_address(int device, uint64_t* address) {
  return attribute(find_XPUATTR_PCI_ADDRESS<XPUDeviceAttr>(0), device, address);
}
int die_on_card(int device, uint64_t* die) {
  return attribute(find_XPUATTR_ONBOARDID<XPUDeviceAttr>(0), device, die);
}

XPUStream as_stream(void* stream) { return static_cast<XPUStream>(stream); }
XPUEvent as_event(void* event) { return static_cast<XPUEvent>(event); }
BKCLContext_t as_context(void* context) { return static_cast<BKCLContext_t>(context); }

// The driver ends a wait after some seconds, and at a signal. A timeout that comes at once is a
// failure of the device.
template <class Wait> int to_the_end(Wait wait) {
  using Code = decltype(XPU_SUCCESS);
  using Clock = std::chrono::steady_clock;
  for (;;) {
    const auto start = Clock::now();
    const int code = wait();
    if (code == 0 || code == THREW) return code;
    const long theirs = code + static_cast<long>(XPU_SUCCESS), size = theirs < 0 ? -theirs : theirs;
    const auto is = [&](Member<Code> member) { return member.is_there && member.value == size; };
    const bool has_timed_out = is(find_XPUERR_TIMEOUT<Code>(0)) && Clock::now() - start > std::chrono::milliseconds(100);
    if (!has_timed_out && !is(find_XPUERR_INTERRUPTED<Code>(0)) && size != EINTR) return code;
  }
}

int stream_create(void** stream) { return XPU(xpu_stream_create(reinterpret_cast<XPUStream*>(stream))); }
int stream_destroy(void* stream) { return XPU(xpu_stream_destroy(as_stream(stream))); }
int stream_wait(void* stream) {
  return to_the_end([&] { return XPU(xpu_wait(as_stream(stream))); });
}
int stream_wait_event(void* stream, void* event) {
  return XPU(xpu_stream_wait_event(as_stream(stream), as_event(event)));
}

int event_create(void** event) { return XPU(xpu_event_create(reinterpret_cast<XPUEvent*>(event))); }
int event_record(void* event, void* stream) { return XPU(xpu_event_record(as_event(event), as_stream(stream))); }
int event_wait(void* event) {
  return to_the_end([&] { return XPU(xpu_event_wait(as_event(event))); });
}
int event_query(void* event) { return XPU(try_xpu_event_query(0, as_event(event))); }

// The header's default kind of memory is the main one.
int allocate(void** pointer, uint64_t bytes) { return XPU(xpu_malloc(pointer, bytes)); }
int deallocate(void* pointer) { return XPU(xpu_free(pointer)); }

XPUMemcpyKind kind_of(int direction) {
  return direction == UPLOAD     ? XPUMemcpyKind::XPU_HOST_TO_DEVICE
         : direction == DOWNLOAD ? XPUMemcpyKind::XPU_DEVICE_TO_HOST
                                 : XPUMemcpyKind::XPU_DEVICE_TO_DEVICE;
}
int copy(void* to, const void* from, uint64_t bytes, int direction) {
  return XPU(xpu_memcpy(to, from, bytes, kind_of(direction)));
}
int copy_async(void* to, const void* from, uint64_t bytes, int direction, void* stream) {
  return XPU(try_xpu_memcpy_async(0, to, const_cast<void*>(from), bytes, kind_of(direction), as_stream(stream)));
}

static_assert(sizeof(BKCLUniqueId) <= 1000, "leancomm shares an id of at most 1,000 bytes");

int unique_id(void* bytes) {
  BKCLUniqueId id;
  memset(&id, 0, sizeof id);
  const int code = BKCL(bkcl_get_unique_id(&id));
  memcpy(bytes, &id, sizeof id);
  return code;
}
int init_rank(void** context, int rank, int size, const void* bytes) {
  BKCLUniqueId id;
  memcpy(&id, bytes, sizeof id);
  return BKCL(bkcl_init_rank(reinterpret_cast<BKCLContext_t*>(context), rank, size, &id));
}
int destroy_context(void* context) { return BKCL(bkcl_destroy_context(as_context(context))); }
int abort_context(void* context) { return BKCL(try_bkcl_comm_abort(0, as_context(context))); }
int group_start() { return BKCL(bkcl_group_start()); }
int group_end() { return BKCL(bkcl_group_end()); }

// `rank` is the root or the peer.
int call(void* context, int function, const void* from, void* to, uint64_t count, int type, int op, int rank,
         void* raw_stream) {
  if (type < 0 || type >= TYPES || op < 0 || op >= OPS || !types[type].is_there || !ops[op].is_there) return LACKING;
  const BKCLContext_t comm = as_context(context);
  const BKCLDataType element = types[type].value;
  const BKCLOp reduction = ops[op].value;
  const XPUStream stream = as_stream(raw_stream);
  switch (function) {
    case ALL_REDUCE: return BKCL(bkcl_all_reduce(comm, from, to, count, element, reduction, stream));
    case BROADCAST: return BKCL(bkcl_broadcast(comm, from, to, count, element, rank, stream));
    case REDUCE: return BKCL(bkcl_reduce(comm, from, to, count, element, reduction, rank, stream));
    case ALL_GATHER: return BKCL(bkcl_all_gather(comm, from, count, to, element, stream));
    case REDUCE_SCATTER: return BKCL(bkcl_reduce_scatter(comm, from, to, count, element, reduction, stream));
    case SEND: return BKCL(bkcl_send(comm, from, count, rank, element, stream));
    case RECV: return BKCL(bkcl_recv(comm, to, count, rank, element, stream));
  }
  return LACKING;
}

// One of the SDK's libraries: an address within it, and its size when the shim was built.
struct Linked {
  const void* address;
  uint64_t bytes;
};

struct Table {
  uint32_t version;
  uint32_t id_bytes;
  uint32_t types;
  uint32_t ops;
  Linked linked[2];
  const char* (*runtime_error)(int);
  const char* (*library_error)(int);
  int (*device_count)(int*);
  int (*current_device)(int*);
  int (*set_device)(int);
  int (*pci_address)(int, uint64_t*);
  int (*die_on_card)(int, uint64_t*);
  int (*stream_create)(void**);
  int (*stream_destroy)(void*);
  int (*stream_wait)(void*);
  int (*stream_wait_event)(void*, void*);
  int (*event_create)(void**);
  int (*event_record)(void*, void*);
  int (*event_wait)(void*);
  int (*event_query)(void*);
  int (*allocate)(void**, uint64_t);
  int (*deallocate)(void*);
  int (*copy)(void*, const void*, uint64_t, int);
  int (*copy_async)(void*, const void*, uint64_t, int, void*);
  int (*unique_id)(void*);
  int (*init_rank)(void**, int, int, const void*);
  int (*destroy_context)(void*);
  int (*abort_context)(void*);
  int (*group_start)();
  int (*group_end)();
  int (*call)(void*, int, const void*, void*, uint64_t, int, int, int, void*);
};

}  // namespace leancomm
#pragma GCC visibility pop

extern "C" __attribute__((visibility("default"))) const void* leancomm_xpu_table() {
  using namespace leancomm;
  void* const pointer = nullptr;
  static const Table table = {
      SHIM_VERSION,
      sizeof(BKCLUniqueId),
      mask_of(leancomm::types, TYPES),
      mask_of(leancomm::ops, OPS),
      {{reinterpret_cast<const void*>(&xpu_set_device), RUNTIME_BYTES},
       {reinterpret_cast<const void*>(&bkcl_get_unique_id), LIBRARY_BYTES}},
      leancomm::runtime_error,
      leancomm::library_error,
      leancomm::device_count,
      leancomm::current_device,
      leancomm::set_device,
      leancomm::pci_address,
      leancomm::die_on_card,
      leancomm::stream_create,
      leancomm::stream_destroy,
      leancomm::stream_wait,
      leancomm::stream_wait_event,
      leancomm::event_create,
      leancomm::event_record,
      leancomm::event_wait,
      has_xpu_event_query(0, XPUEvent()) ? leancomm::event_query : nullptr,
      leancomm::allocate,
      leancomm::deallocate,
      leancomm::copy,
      has_xpu_memcpy_async(0, pointer, pointer, uint64_t(), XPUMemcpyKind(), XPUStream()) ? leancomm::copy_async
                                                                                          : nullptr,
      leancomm::unique_id,
      leancomm::init_rank,
      leancomm::destroy_context,
      has_bkcl_comm_abort(0, BKCLContext_t()) ? leancomm::abort_context : nullptr,
      leancomm::group_start,
      leancomm::group_end,
      leancomm::call,
  };
  return &table;
}
