#include "write_rows.h"

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace jax_fa4 {
namespace {

namespace ffi = xla::ffi;

// `stored[blocks[i], places[i]] = rows[i]`, where that lies within `stored`. The first operand
// shares its buffer with `stored`.
ffi::Error WriteRows(ffi::AnyBuffer, ffi::Buffer<ffi::S32> blocks, ffi::Buffer<ffi::S32> places,
                     ffi::AnyBuffer rows, ffi::Result<ffi::AnyBuffer> stored) {
  const std::size_t count = blocks.element_count();
  const auto shape = stored->dimensions();
  if (count == 0 || stored->size_bytes() == 0) return ffi::Error::Success();
  const std::size_t row_bytes = shape.size() < 2 ? 0 : stored->size_bytes() / (shape[0] * shape[1]);
  if (row_bytes == 0 || places.element_count() != count || rows.size_bytes() != count * row_bytes) {
    return ffi::Error::InvalidArgument("jax_fa4 got rows that do not fit the array to write to");
  }
  auto* to = static_cast<std::byte*>(stored->untyped_data());
  const auto* from = static_cast<const std::byte*>(rows.untyped_data());
  for (std::size_t i = 0; i < count; ++i) {
    const std::int64_t block = blocks.typed_data()[i], place = places.typed_data()[i];
    if (block < 0 || block >= shape[0] || place < 0 || place >= shape[1]) continue;
    std::memmove(to + (block * shape[1] + place) * row_bytes, from + i * row_bytes, row_bytes);
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kWriteRows, WriteRows,
                       ffi::Ffi::Bind()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::Buffer<ffi::S32>>()
                           .Arg<ffi::Buffer<ffi::S32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>());

}  // namespace

XLA_FFI_Handler* WriteRowsHandler() { return kWriteRows; }

}  // namespace jax_fa4
