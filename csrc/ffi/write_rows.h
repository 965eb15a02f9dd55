// A scatter of whole rows, in place, for CPUs. jax_fa4/_kv_cache/write_rows.py emits the calls and
// says why.

#ifndef JAX_FA4_CSRC_FFI_WRITE_ROWS_H_
#define JAX_FA4_CSRC_FFI_WRITE_ROWS_H_

#include "xla/ffi/api/c_api.h"

namespace jax_fa4 {

XLA_FFI_Handler* WriteRowsHandler();

}  // namespace jax_fa4

#endif  // JAX_FA4_CSRC_FFI_WRITE_ROWS_H_
