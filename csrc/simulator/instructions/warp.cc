// Exchanges between the lanes of a warp.
#include "instructions/decoder.h"

namespace simulator {
namespace {

// The lanes that take part together with `lane`.
LaneMask team(const Warp& warp, const Operand& members, int lane) {
  return warp.row(members.row)[lane] & warp.active;
}

// The lane to read from, or -1 if that would leave the segment.
int shuffle_source(char mode, int lane, int operand, uint32_t control) {
  int segment = control >> 8 & 31;
  int limit = (lane & segment) | (control & 31 & ~segment);
  operand &= 31;
  if (mode == 'u') return lane - operand >= limit ? lane - operand : -1;
  int source = mode == 'd'   ? lane + operand
               : mode == 'b' ? lane ^ operand
                             : (lane & segment) | (operand & ~segment);
  return source <= limit ? source : -1;
}

Action shuffle(Decoder& d) {
  char mode = d.one_of({"up", "down", "bfly", "idx"})[0];
  d.require({"b32"});
  auto results = d.destination_and_predicate(kU32);
  Operand value = d.source(kU32), operand = d.source(kU32), control = d.source(kU32);
  Operand members = d.member_mask();
  return [=](Warp& warp) {
    Row values{};
    LaneMask in_range = 0;
    for (int lane : Lanes{warp.active}) {
      int source =
          shuffle_source(mode, lane, warp.row(operand.row)[lane], warp.row(control.row)[lane]);
      if (source >= 0) in_range |= 1u << lane;
      if (source < 0) source = lane;
      bool defined = team(warp, members, lane) >> source & 1;
      values[lane] = defined ? warp.row(value.row)[source] : kF32.nan();
    }
    warp.write_row(results.first.row, values);
    warp.write_predicate(results.second, in_range);
  };
}

Action vote(Decoder& d) {
  std::string_view mode = d.one_of({"all", "any", "uni", "ballot"});
  Operand result = d.destination(d.type()), predicate = d.source(kPredicate);
  return [=, members = d.member_mask()](Warp& warp) {
    LaneMask votes = warp.read_predicate(predicate);
    Row outcomes{};
    for (int lane : Lanes{warp.active}) {
      LaneMask voters = team(warp, members, lane), ayes = votes & voters;
      outcomes[lane] = mode == "ballot" ? ayes
                       : mode == "any"  ? ayes != 0
                                        : ayes == voters || (mode == "uni" && !ayes);
    }
    warp.write_row(result.row, outcomes);
  };
}

Action reduce(Decoder& d) {
  using Combine = int64_t (*)(int64_t, int64_t);
  static const std::map<std::string_view, Combine> operations = {
      {"add", [](int64_t a, int64_t b) { return a + b; }},
      {"min", [](int64_t a, int64_t b) { return std::min(a, b); }},
      {"max", [](int64_t a, int64_t b) { return std::max(a, b); }},
      {"and", [](int64_t a, int64_t b) { return a & b; }},
      {"or", [](int64_t a, int64_t b) { return a | b; }},
      {"xor", [](int64_t a, int64_t b) { return a ^ b; }},
      {"float min",
       [](int64_t a, int64_t b) -> int64_t {
         return as_bits(std::fmin(as_float(a), as_float(b)));
       }},
      {"float max",
       [](int64_t a, int64_t b) -> int64_t {
         return as_bits(std::fmax(as_float(a), as_float(b)));
       }},
  };
  Type type = d.type();
  Combine combine = type.is_float()
                        ? operations.at(text("float ", d.one_of({"min", "max"})))
                        : operations.at(d.one_of({"add", "min", "max", "and", "or", "xor"}));
  bool keeps_nan = type.is_float() && d.has("NaN");
  Operand result = d.destination(type), source = d.source(type);
  return [=, members = d.member_mask()](Warp& warp) {
    Values values = warp.read(source), totals = values;
    for (int lane : Lanes{warp.active}) {
      bool saw_nan = false;
      for (int other : Lanes{team(warp, members, lane)}) {
        if (other != lane) totals[lane] = combine(totals[lane], values[other]);
        saw_nan |= keeps_nan && std::isnan(as_float(values[other]));
      }
      if (saw_nan) totals[lane] = kF32.nan();
    }
    warp.write(result, totals);
  };
}

Action match_any(Decoder& d) {
  Operand result = d.destination(kU32), source = d.source(d.type());
  return [=, members = d.member_mask()](Warp& warp) {
    Values values = warp.read(source);
    Row matches{};
    for (int lane : Lanes{warp.active}) {
      for (int other : Lanes{team(warp, members, lane)}) {
        matches[lane] |= uint32_t{values[other] == values[lane]} << other;
      }
    }
    warp.write_row(result.row, matches);
  };
}

Action elect(Decoder& d) {
  auto results = d.destination_and_predicate(kU32);
  d.member_mask();
  return [=](Warp& warp) {
    int leader = *Lanes{warp.active};
    warp.fill(results.first, leader);
    warp.write_predicate(results.second, 1u << leader);
  };
}

Action active_mask(Decoder& d) {
  d.require({"b32"});
  return [result = d.destination(kU32)](Warp& warp) { warp.fill(result, warp.active); };
}

// The meeting is its whole effect, as a warp's lanes share one clock.
Action synchronise(Decoder& d) {
  d.member_mask();
  return [](Warp&) {};
}

}  // namespace

InstructionTable warp_instructions() {
  return {
      {"activemask", active_mask},   {"bar.warp.sync", synchronise}, {"elect.sync", elect},
      {"match.any.sync", match_any}, {"redux.sync", reduce},         {"shfl.sync", shuffle},
      {"vote.sync", vote},
  };
}

}  // namespace simulator
