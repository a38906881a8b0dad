// A stand-in, with made-up numbers.
#pragma once
#include <stddef.h>

#include "xpu/runtime.h"

#define STAND_IN_NAMESPACE stand_in

namespace stand_in {

const int BKCL_UNIQUE_ID_BYTES = 248;
struct BKCLUniqueId {
  char id[BKCL_UNIQUE_ID_BYTES];
};
typedef struct BKCLContext* BKCLContext_t;

enum BKCLResult_t {
  BKCL_SYSTEM_ERROR = 0,
  BKCL_INTERNAL_ERROR = 1,
  BKCL_SUCCESS = 2,
  BKCL_INVALID_ARGUMENT = 3,
  BKCL_RUNTIME_ERROR = 4,
};
enum BKCLDataType {
  BKCL_INT32 = 0,
  BKCL_FLOAT64 = 1,
  BKCL_BFLOAT16 = 2,
  BKCL_FLOAT = 3,
  BKCL_INT8 = 4,
  BKCL_INT64 = 5,
  BKCL_UINT64 = 6,
  BKCL_UINT8 = 7,
  BKCL_UINT32 = 8,
  BKCL_FLOAT16 = 9,
};
enum BKCLOp { BKCL_PRODUCT = 0, BKCL_ADD = 1, BKCL_AVG = 2, BKCL_MAX = 3, BKCL_MIN = 4, BKCL_NUM_OPS = 5 };

#include "bkcl_calls.h"
BKCLResult_t bkcl_comm_abort(BKCLContext_t context);

}  // namespace stand_in

using namespace stand_in;
