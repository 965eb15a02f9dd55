// Blackwell's MMA into tensor memory, by one CTA, and the commit that reports its completion.
#include "instructions/matrix.h"
#include "instructions/tensor_memory.h"

namespace simulator {
namespace {

constexpr int kRowsAtOnce = 16;
constexpr uint64_t kVersion = 1;  // Of matrix descriptors.

struct InstructionDescriptor {
  explicit InstructionDescriptor(uint32_t bits)
      : a_format(bits >> 7 & 1 ? kBf16 : kF16),
        b_format(bits >> 10 & 1 ? kBf16 : kF16),
        a_mn_major(bits >> 15 & 1),
        b_mn_major(bits >> 16 & 1),
        columns((bits >> 17 & 0x3f) * 8),
        rows((bits >> 24 & 0x1f) * 16) {
    constexpr uint32_t kFields = 0x1f7f'8480, kAccumulatesInF32 = 1 << 4;
    if (uint32_t unknown = (bits & ~kFields) ^ kAccumulatesInF32) {
      fail("bit ", std::countr_zero(unknown), " of instruction descriptor ", Hex{bits},
           " is not modelled");
    }
    if (a_format != b_format) fail("an MMA of f16 with bf16 is not modelled");
    if ((rows != 64 && rows != 128) || !columns || columns > Panel::kWidest) {
      fail("there is no MMA of shape ", rows, " x ", columns);
    }
  }

  Format a_format, b_format;
  bool a_mn_major, b_mn_major;
  int columns, rows;
};

// An MMA of 128 rows fills every lane. One of 64 rows fills half of each quarter.
struct QuarterRows {
  int first_lane;
  int count;

  QuarterRows(const TensorAddress& address, int rows)
      : first_lane(address.lane), count(rows / kWarpsPerGroup) {
    if (first_lane % count || first_lane >= kLanes) {
      fail("an MMA cannot start at tensor memory lane ", first_lane);
    }
  }

  LaneMask lanes() const { return kAllLanes >> (kLanes - count) << first_lane; }
};

void read_tensor_operand(TensorAddress address, const InstructionDescriptor& shape,
                         const Access& access, Panel& a) {
  if (shape.a_mn_major) fail("an operand in tensor memory cannot be transposed");
  QuarterRows rows(address, shape.rows);
  for (int quarter = 0; quarter < kWarpsPerGroup; ++quarter) {
    const float* cells =
        locate_tensor(quarter, rows.lanes(), address.column, kDepth / 2, access) + rows.first_lane;
    for (int k = 0; k < kDepth; ++k) {
      for (int row = 0; row < rows.count; ++row) {
        uint32_t pair = as_bits(cells[k / 2 * kTensorLanes + row]);
        a.at(quarter * rows.count + row, k) = widen(pair >> 16 * (k % 2) & 0xffff, shape.a_format);
      }
    }
  }
}

void accumulate(TensorAddress address, const InstructionDescriptor& shape, bool keeps_old,
                const Access& write, const Panel& a, const Panel& b) {
  QuarterRows rows(address, shape.rows);
  Access update = write;
  update.reads_too = keeps_old;
  for (int quarter = 0; quarter < kWarpsPerGroup; ++quarter) {
    float* cells = locate_tensor(quarter, rows.lanes(), address.column, shape.columns, update) +
                   rows.first_lane;
    for (int n = 0; n < shape.columns && !keeps_old; ++n) {
      std::fill_n(cells + n * kTensorLanes, rows.count, 0.0f);
    }
    for (int row = 0; row < rows.count; row += kRowsAtOnce) {
      multiply_16_rows(a, quarter * rows.count + row, b, shape.columns, cells + row, kTensorLanes);
    }
  }
}

// A commit covers the MMAs of its own thread only.
int issuing_lane(Warp& warp) {
  int lane = *Lanes{warp.active};
  if (!std::has_single_bit(warp.active)) {
    fail("lanes ", Hex{warp.active}, " issue what one thread must");
  }
  if (warp.tensor.mma_lane >= 0 && warp.tensor.mma_lane != lane) {
    fail("MMAs and commits from different lanes of a warp are not modelled");
  }
  return warp.tensor.mma_lane = lane;
}

class Multiply {
 public:
  explicit Multiply(Decoder& d)
      : accumulator_(d.address()), a_in_tensor_memory_(d.next_is(ptx::Term::Kind::kAddress)) {
    d.require({"cta_group::1", "kind::f16"});
    d.has("collector::a::discard");  // The default.
    a_ = d.address();
    b_ = d.source(kU64);
    descriptor_ = d.source(kU32);
    if (d.next_length() > 1) disabled_lanes_ = d.sources(kU32);
    accumulates_ = d.source(kPredicate);
  }

  void operator()(Warp& warp) const {
    int lane = issuing_lane(warp);
    for (const Operand& mask : disabled_lanes_) {
      if (warp.read_uniform(mask)) fail("disabled output lanes are not modelled");
    }
    InstructionDescriptor shape(warp.read_uniform(descriptor_));
    TensorAddress result(accumulator_.read_uniform(warp));
    Access access = warp.issue(warp.tensor.mma, Unit::kTensorMma, Mode::kRead);
    Panel a, b;
    read_operands(warp, shape, access, a, b);
    access.stamp.mode = Mode::kWrite;
    access.stamp.layout = shape.rows << 23 | shape.columns << 14 | result.lane << 9 | result.column;
    accumulate(result, shape, warp.read_predicate(accumulates_) >> lane & 1, access, a, b);
    warp.trace(access.stamp, result.column);
  }

 private:
  void read_operands(Warp& warp, const InstructionDescriptor& shape, const Access& access, Panel& a,
                     Panel& b) const {
    auto record = [&](const std::string& form) {
      warp.grid().report.forms.insert("tcgen05.mma: " + form);
    };
    if (a_in_tensor_memory_) {
      read_tensor_operand(TensorAddress(a_.read_uniform(warp)), shape, access, a);
      record("A in tensor memory");
    } else {
      SharedMatrix matrix(a_.read_uniform(warp), shape.a_mn_major, shape.a_format, kVersion);
      matrix.read(0, shape.rows, access, a);
      record("A " + matrix.describe(shape.rows));
    }
    SharedMatrix matrix(warp.read_uniform(b_), shape.b_mn_major, shape.b_format, kVersion);
    matrix.read(0, shape.columns, access, b);
    record("B " + matrix.describe(shape.columns));
    record(shape.rows == 128 ? "M = 128" : "M = 64");
    record(shape.a_format == kBf16 ? "bf16" : "f16");
  }

  Address accumulator_;
  bool a_in_tensor_memory_;
  Address a_ = {};
  Operand b_, descriptor_, accumulates_;
  std::vector<Operand> disabled_lanes_;
};

Action multiply(Decoder& d) { return Multiply(d); }

Action commit(Decoder& d) {
  d.require({"cta_group::1", "mbarrier::arrive::one", "b64"});
  uint64_t window = d.has("shared::cluster") ? 0 : kSharedWindow;
  Address address = d.address();
  auto multicast = d.has("multicast::cluster") ? std::optional(d.source(kU16)) : std::nullopt;
  return [=](Warp& warp) {
    issuing_lane(warp);
    warp.tensor.fence_before_sync(warp.clock);
    Clock complete = warp.clock;
    complete.learn(warp.tensor.mma.agent, warp.tensor.mma.issued);
    uint64_t target = address.read_uniform(warp) - window;
    LaneMask ranks =
        multicast ? warp.read_uniform(*multicast) : 1u << warp.cluster().block_at(target).rank;
    for (int rank : Lanes{ranks}) {
      Mbarrier& barrier = Mbarrier::at(warp, shared_address(rank, shared_offset(target)));
      barrier.publish(complete);
      barrier.arrive(1);
    }
    warp.tick();
  };
}

}  // namespace

InstructionTable tcgen05_mma_instructions() {
  return {{"tcgen05.commit", commit}, {"tcgen05.mma", multiply}};
}

}  // namespace simulator
