// Blackwell's MMA into tensor memory, and the commit that reports its completion.
//
// In a CTA pair, the same descriptors name half of A's rows and half of B's columns in each CTA.
// Each CTA receives the rows of the result that its A gives, with the columns of both.
#include "instructions/matrix.h"
#include "instructions/tensor_memory.h"

namespace simulator {
namespace {

constexpr int kRowsAtOnce = 16;
constexpr uint64_t kVersion = 1;  // Of matrix descriptors.

struct InstructionDescriptor {
  InstructionDescriptor(uint32_t bits, int group_size)
      : a_format(bits >> 7 & 1 ? kBf16 : kF16),
        b_format(bits >> 10 & 1 ? kBf16 : kF16),
        a_mn_major(bits >> 15 & 1),
        b_mn_major(bits >> 16 & 1),
        columns((bits >> 17 & 0x3f) * 8),
        rows((bits >> 24 & 0x1f) * 16),
        ctas(group_size) {
    constexpr uint32_t kFields = 0x1f7f'8480, kAccumulatesInF32 = 1 << 4;
    if (uint32_t unknown = (bits & ~kFields) ^ kAccumulatesInF32) {
      fail("bit ", std::countr_zero(unknown), " of instruction descriptor ", Hex{bits},
           " is not modelled");
    }
    if (a_format != b_format) fail("an MMA of f16 with bf16 is not modelled");
    if ((rows != 64 * ctas && rows != 128 * ctas) || !columns || columns % (8 * ctas) ||
        columns > Panel::kWidest) {
      fail("there is no MMA of shape ", rows, " x ", columns, " with .cta_group::", ctas);
    }
  }

  int rows_per_cta() const { return rows / ctas; }
  int columns_per_cta() const { return columns / ctas; }

  // A pair's 64 rows in each CTA still fill every lane: the upper 64 hold the odd CTA's columns.
  bool is_folded() const { return ctas == 2 && rows == 128; }
  int lanes() const { return is_folded() ? kTensorLanes : rows_per_cta(); }

  Format a_format, b_format;
  bool a_mn_major, b_mn_major;
  int columns, rows, ctas;
};

// An MMA fills every lane, or with 64 rows in one CTA, half of each quarter.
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

void read_tensor_operand(Block& block, TensorAddress address, const InstructionDescriptor& shape,
                         const Access& access, Panel& a) {
  if (shape.a_mn_major) fail("an operand in tensor memory cannot be transposed");
  if (shape.is_folded()) fail("a pair's operand of 128 rows in tensor memory is not modelled");
  QuarterRows rows(address, shape.lanes());
  for (int quarter = 0; quarter < kWarpsPerGroup; ++quarter) {
    const float* cells =
        locate_tensor(block, quarter, rows.lanes(), address.column, kDepth / 2, access) +
        rows.first_lane;
    for (int k = 0; k < kDepth; ++k) {
      for (int row = 0; row < rows.count; ++row) {
        uint32_t pair = as_bits(cells[k / 2 * kTensorLanes + row]);
        a.at(quarter * rows.count + row, k) = widen(pair >> 16 * (k % 2) & 0xffff, shape.a_format);
      }
    }
  }
}

// Adds the product of a block's A with the B of the group's `half`th block.
void accumulate(Block& block, TensorAddress address, const InstructionDescriptor& shape, int half,
                const Access& update, const Panel& a, const Panel& b) {
  QuarterRows rows(address, shape.lanes());
  int columns = shape.columns_per_cta(), quarters = shape.rows_per_cta() / rows.count;
  int first_quarter = shape.is_folded() ? half * quarters : 0;
  int first_column = address.column + (shape.is_folded() ? 0 : half * columns);
  for (int quarter = 0; quarter < quarters; ++quarter) {
    float* cells =
        locate_tensor(block, first_quarter + quarter, rows.lanes(), first_column, columns, update) +
        rows.first_lane;
    for (int n = 0; n < columns && !update.reads_too; ++n) {
      std::fill_n(cells + n * kTensorLanes, rows.count, 0.0f);
    }
    for (int row = 0; row < rows.count; row += kRowsAtOnce) {
      multiply_16_rows(a, quarter * rows.count + row, b, columns, cells + row, kTensorLanes);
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
      : group_(d),
        accumulator_(d.address()),
        a_in_tensor_memory_(d.next_is(ptx::Term::Kind::kAddress)) {
    d.require({"kind::f16"});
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
    std::vector<Block*> blocks = group_.blocks(warp);
    InstructionDescriptor shape(warp.read_uniform(descriptor_), group_.size);
    TensorAddress result(accumulator_.read_uniform(warp));
    Access read = warp.issue(warp.tensor.mma, Unit::kTensorMma, Mode::kRead), update = read;
    update.stamp.mode = Mode::kWrite;
    update.stamp.layout = shape.rows << 23 | shape.columns << 14 | result.lane << 9 | result.column;
    update.reads_too = warp.read_predicate(accumulates_) >> lane & 1;
    Panel a[2], b[2];
    for (int i = 0; i < group_.size; ++i) read_operands(warp, *blocks[i], shape, read, a[i], b[i]);
    for (int i = 0; i < group_.size; ++i) {
      for (int half = 0; half < group_.size; ++half) {
        accumulate(*blocks[i], result, shape, half, update, a[i], b[half]);
      }
    }
    warp.grid().report.work.tensor_flops += 2 * shape.rows * shape.columns * kDepth;
    warp.trace(update.stamp, result.column);
  }

 private:
  void read_operands(Warp& warp, Block& block, const InstructionDescriptor& shape,
                     const Access& access, Panel& a, Panel& b) const {
    // What calibration shows of one CTA's MMAs says nothing of a pair's.
    auto record = [&](const std::string& form) {
      warp.grid().report.forms.insert(
          (shape.ctas == 1 ? "tcgen05.mma: " : "tcgen05.mma of a pair: ") + form);
    };
    if (a_in_tensor_memory_) {
      read_tensor_operand(block, TensorAddress(a_.read_uniform(warp)), shape, access, a);
      record("A in tensor memory");
    } else {
      SharedMatrix matrix(a_.read_uniform(warp), shape.a_mn_major, shape.a_format, kVersion);
      matrix.read(block, 0, shape.rows_per_cta(), access, a);
      record("A " + matrix.describe(shape.rows_per_cta()));
    }
    SharedMatrix matrix(warp.read_uniform(b_), shape.b_mn_major, shape.b_format, kVersion);
    matrix.read(block, 0, shape.columns_per_cta(), access, b);
    record("B " + matrix.describe(shape.columns_per_cta()));
    record("M = " + std::to_string(shape.rows));
    record(shape.a_format == kBf16 ? "bf16" : "f16");
    if (warp.block.rank % shape.ctas) record("issued by the odd CTA");
  }

  CtaGroup group_;
  Address accumulator_;
  bool a_in_tensor_memory_;
  Address a_ = {};
  Operand b_, descriptor_, accumulates_;
  std::vector<Operand> disabled_lanes_;
};

Action multiply(Decoder& d) { return Multiply(d); }

Action commit(Decoder& d) {
  d.require({"mbarrier::arrive::one", "b64"});
  CtaGroup group(d);
  uint64_t window = d.has("shared::cluster") ? 0 : kSharedWindow;
  Address address = d.address();
  auto multicast = d.has("multicast::cluster") ? std::optional(d.source(kU16)) : std::nullopt;
  return [=](Warp& warp) {
    issuing_lane(warp);
    group.blocks(warp);  // Fails if the other CTA of a pair has gone.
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
