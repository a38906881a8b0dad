// A stand-in, with made-up numbers.
#pragma once
#include <stdint.h>

enum { XPU_SUCCESS = 0, XPUERR_NODEV = 11, XPUERR_NOMEM = 12, XPUERR_KEXCEPTION = 13, XPUERR_TIMEOUT = 14 };
typedef enum { XPU_MEM_MAIN = 0, XPU_MEM_L3 = 1 } XPUMemoryKind;
typedef enum { XPU_DEVICE_TO_HOST = 0, XPU_HOST_TO_DEVICE = 1, XPU_DEVICE_TO_DEVICE = 2 } XPUMemcpyKind;
typedef enum { XPUATTR_PCI_ADDRESS = 0, XPUATTR_ONBOARDID = 3 } XPUDeviceAttr;
typedef void* XPUStream;
typedef void* XPUEvent;

inline const char* xpu_strerror(int code) { return code == XPUERR_NOMEM ? "out of memory" : "simulated failure"; }

extern "C" {
#include "runtime_calls.h"
}
