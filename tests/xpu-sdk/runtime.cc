// The stand-ins' libxpurt.so.

#include <unistd.h>

#include <atomic>
#include <chrono>

#include <xpu/runtime.h>

#include "simulator.h"

namespace {

std::atomic<bool> is_broken;

// The simulator's per-thread default stream, which is in no order with any other.
void* const UNORDERED = reinterpret_cast<void*>(2);

#define ON_DEVICE(call) (current_device(), (call) == 0 ? XPU_SUCCESS : XPUERR_NOMEM)

int queue_copy(void* to, const void* from, uint64_t bytes, XPUMemcpyKind kind, void* stream) {
  switch (kind) {
    case XPU_HOST_TO_DEVICE: return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
    case XPU_DEVICE_TO_HOST: return cuMemcpyDtoHAsync_v2(to, from, bytes, stream);
    case XPU_DEVICE_TO_DEVICE: return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
  }
  violated("an unknown kind of copy");
}

}  // namespace

// From now on no event is done, and each wait fails, as after a kernel's exception.
extern "C" void stand_in_break_device() { is_broken = true; }

int xpu_device_count(int* count) { return cuInit(0) || cuDeviceGetCount(count) ? XPUERR_NODEV : XPU_SUCCESS; }

int xpu_set_device(int device) {
  if (device < 0) violated("a device's number is negative");
  cuCtxSetCurrent(device + 1);
  return XPU_SUCCESS;
}

int xpu_current_device(int* device) {
  *device = current_device();
  return XPU_SUCCESS;
}

// For the current device, whichever is asked about. Where there is ONBOARDID, two share an address.
int xpu_device_get_attr(uint64_t* value, XPUDeviceAttr attribute, int) {
  unsigned char uuid[16];
  cuDeviceGetUuid_v2(uuid, current_device());
#ifdef STAND_IN_HAS_OPTIONAL_CALLS
  if (attribute != XPUATTR_PCI_ADDRESS) violated("an unknown attribute");
  *value = uuid[0];
#else
  *value = attribute == XPUATTR_PCI_ADDRESS ? uuid[0] / 2 : uuid[0] % 2;
#endif
  return XPU_SUCCESS;
}

int xpu_malloc(void** pointer, uint64_t bytes, XPUMemoryKind kind) {
  if (kind != XPU_MEM_MAIN) violated("L3 memory is reserved");
  return ON_DEVICE(cuMemAlloc_v2(pointer, bytes));
}

int xpu_free(void* pointer) { return ON_DEVICE(cuMemFree_v2(pointer)); }

int xpu_memcpy(void* to, const void* from, uint64_t bytes, XPUMemcpyKind kind) {
  return ON_DEVICE(queue_copy(to, from, bytes, kind, UNORDERED) || cuStreamSynchronize(UNORDERED));
}

int xpu_stream_create(XPUStream* stream) { return ON_DEVICE(cuStreamCreate(stream, 0)); }
int xpu_stream_destroy(XPUStream stream) { return ON_DEVICE(cuStreamSynchronize(stream) || cuStreamDestroy_v2(stream)); }
int xpu_wait(XPUStream stream) { return is_broken ? XPUERR_KEXCEPTION : ON_DEVICE(cuStreamSynchronize(stream)); }
int xpu_stream_wait_event(XPUStream stream, XPUEvent event) { return ON_DEVICE(cuStreamWaitEvent(stream, event, 0)); }

int xpu_event_create(XPUEvent* event) { return ON_DEVICE(cuEventCreate(event, 0)); }
int xpu_event_record(XPUEvent event, XPUStream stream) { return ON_DEVICE(cuEventRecord(event, stream)); }

// It gives up as the real driver does, only sooner.
int xpu_event_wait(XPUEvent event) {
  if (is_broken) return XPUERR_KEXCEPTION;
  current_device();
  for (const auto start = std::chrono::steady_clock::now(); cuEventQuery(event); usleep(100)) {
    if (std::chrono::steady_clock::now() - start > std::chrono::milliseconds(150)) return -XPUERR_TIMEOUT;
  }
  return ON_DEVICE(cuEventSynchronize(event));
}

#ifdef STAND_IN_HAS_OPTIONAL_CALLS
int xpu_event_query(XPUEvent event) {
  current_device();
  return is_broken ? XPUERR_KEXCEPTION : cuEventQuery(event) ? XPUERR_NOT_READY : XPU_SUCCESS;
}

int xpu_memcpy_async(void* to, const void* from, uint64_t bytes, XPUMemcpyKind kind, XPUStream stream) {
  return ON_DEVICE(queue_copy(to, from, bytes, kind, stream));
}
#endif
