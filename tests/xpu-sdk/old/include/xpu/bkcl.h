// A stand-in, with made-up numbers.
#pragma once
#include <stddef.h>

#include "xpu/runtime.h"

#define BKCL_UNIQUE_ID_BYTES 96
typedef struct {
  char id[BKCL_UNIQUE_ID_BYTES];
} BKCLUniqueId;
typedef void* BKCLContext_t;

typedef enum {
  BKCL_SUCCESS = 0,
  BKCL_INVALID_ARGUMENT = 1,
  BKCL_RUNTIME_ERROR = 2,
  BKCL_SYSTEM_ERROR = 3,
  BKCL_INTERNAL_ERROR = 4,
} BKCLResult_t;
typedef enum {
  BKCL_FLOAT = 0,
  BKCL_INT64 = 1,
  BKCL_FLOAT16 = 2,
  BKCL_INT32 = 3,
  BKCL_UINT8 = 4,
  BKCL_FLOAT64 = 5,
} BKCLDataType;
typedef enum { BKCL_MAX = 0, BKCL_MIN = 1, BKCL_ADD = 2, BKCL_PRODUCT = 3, BKCL_NUM_OPS = 4 } BKCLOp;

extern "C" {
#include "bkcl_calls.h"
}
