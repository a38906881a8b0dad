// The simulator's functions that the stand-ins sit on. Each returns 0 on success.
#pragma once
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

extern "C" {
int cuInit(unsigned);
int cuDeviceGetCount(int*);
int cuDeviceGetUuid_v2(void*, int);
int cuCtxGetCurrent(size_t*);
int cuCtxSetCurrent(size_t);
int cuMemAlloc_v2(void*, size_t);
int cuMemFree_v2(void*);
int cuMemcpyHtoDAsync_v2(void*, const void*, size_t, void*);
int cuMemcpyDtoHAsync_v2(void*, const void*, size_t, void*);
int cuMemcpyDtoDAsync_v2(void*, const void*, size_t, void*);
int cuStreamCreate(void*, unsigned);
int cuStreamDestroy_v2(void*);
int cuStreamSynchronize(void*);
int cuStreamWaitEvent(void*, void*, unsigned);
int cuEventCreate(void*, unsigned);
int cuEventRecord(void*, void*);
int cuEventQuery(void*);
int cuEventSynchronize(void*);

int ncclGetUniqueId(void*);
int simBkclInit(void*, const char* id, size_t id_bytes, int rank, int size);
int ncclCommAbort(void*);
int ncclCommDestroy(void*);
int ncclGroupStart();
int ncclGroupEnd();
int ncclAllReduce(const void*, void*, size_t, int type, int op, void*, void*);
int ncclBroadcast(const void*, void*, size_t, int type, int root, void*, void*);
int ncclReduce(const void*, void*, size_t, int type, int op, int root, void*, void*);
int ncclAllGather(const void*, void*, size_t, int type, void*, void*);
int ncclReduceScatter(const void*, void*, size_t, int type, int op, void*, void*);
int ncclSend(const void*, size_t, int type, int peer, void*, void*);
int ncclRecv(void*, size_t, int type, int peer, void*, void*);
}

[[noreturn]] inline void violated(const char* violation) {
  fprintf(stderr, "stand-in: VIOLATION: %s\n", violation);
  abort();
}

// A thread that has set no device has the first. The simulator's context is the device plus one.
inline int current_device() {
  size_t context = 0;
  cuCtxGetCurrent(&context);
  if (context == 0) cuCtxSetCurrent(context = 1);
  return static_cast<int>(context) - 1;
}
