// A stand-in, with made-up numbers.
#pragma once
#include <stdint.h>

#define STAND_IN_HAS_OPTIONAL_CALLS

enum { XPU_SUCCESS = 7, XPUERR_NODEV = 21, XPUERR_NOMEM = 22, XPUERR_KEXCEPTION = 23, XPUERR_TIMEOUT = 24,
       XPUERR_NOT_READY = -600 };
enum XPUMemoryKind { XPU_MEM_L3 = 0, XPU_MEM_MAIN = 1 };
enum XPUMemcpyKind { XPU_DEVICE_TO_DEVICE = 0, XPU_DEVICE_TO_HOST = 1, XPU_HOST_TO_DEVICE = 2 };
enum XPUDeviceAttr { XPUATTR_PCI_ADDRESS = 9 };
typedef struct Stream_st* XPUStream;
typedef struct Event_st* XPUEvent;

extern "C" {
#include "runtime_calls.h"
int xpu_event_query(XPUEvent event);
int xpu_memcpy_async(void* to, const void* from, uint64_t bytes, XPUMemcpyKind kind, XPUStream stream);
}
