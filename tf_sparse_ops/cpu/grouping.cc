#include "tf_sparse_ops/cpu/grouping.h"

#include <algorithm>
#include <utility>

namespace tso::cpu {
namespace {

constexpr int kMaxDigitBits = 11;        // The counters of a digit fit the first-level cache.
constexpr int64_t kSmallestRadix = 128;  // Below this, clearing the counters costs more.

std::string DescribeId(const Region& region, const Buffer& indices, int64_t position) {
  std::vector<int64_t> id;
  for (int c = 0; c < region.coordinates; ++c) {
    id.push_back(indices.GetInteger(position * region.coordinates + c));
  }
  return "indices[" + ToText(position) + "] = " + (id.size() == 1 ? ToText(id[0]) : ToText(id));
}

template <typename Id>
bool AllBelow(const Id* ids, int64_t count, int64_t limit) {
  uint64_t signs = 0;  // Sign bits vectorize on every instruction set; 64-bit comparisons do not.
  for (int64_t j = 0; j < count; ++j) {
    const uint64_t id = int64_t{ids[j]};
    signs |= id | (static_cast<uint64_t>(limit) - 1 - id);
  }
  return signs >> 63 == 0;
}

// Of `steps + 1` numbers. A negative one counts as a fall.
template <typename Split>
bool NeverFall(const Split* splits, int64_t steps) {
  uint64_t signs = 0;
  for (int64_t j = 0; j < steps; ++j) {
    const uint64_t next = int64_t{splits[j + 1]};
    signs |= next | (next - int64_t{splits[j]});
  }
  return signs >> 63 == 0;
}

struct Survey {
  bool in_range = true, ascending = true;
};

template <typename KeyAt>
Survey Pack(const Entries entries, const uint64_t limit, uint64_t* words, KeyAt key_at) {
  bool in_range = true, ascending = true;
  for (uint64_t j = 0, previous = 0; j < static_cast<uint64_t>(entries.count); ++j) {
    const uint64_t key = std::min<uint64_t>(key_at(j), limit);
    in_range &= key < limit;
    ascending &= key >= previous;
    words[j] = entries.Pack(key, j);
    previous = key;
  }
  return {in_range, ascending};
}

}  // namespace

Status CheckIds(const Region& region, const Buffer& indices) {
  if (!region.gathered || region.coordinates == 0) return {};
  if (region.coordinates == 1 &&
      (indices.dtype == DType::kInt32
           ? AllBelow(indices.As<int32_t>(), region.ids, region.limit[0])
           : AllBelow(indices.As<int64_t>(), region.ids, region.limit[0]))) {
    return {};
  }
  for (int64_t position = 0; position < region.ids; ++position) {
    if (region.Key(indices, position) < region.keyed.count) continue;
    const std::string id = DescribeId(region, indices, position);
    if (region.coordinates == 1) {
      return InvalidArgument(id, " is not in [0, ", region.limit[0], ").");
    }
    return InvalidArgument(id, " does not index into shape ",
                           std::vector<int64_t>(region.limit, region.limit + region.coordinates),
                           ".");
  }
  return {};
}

Status CheckSplits(const Bags& bags, int64_t ids, bool skip_bad_ids) {
  if (bags.splits.GetInteger(0) == 0 && bags.splits.GetInteger(bags.count) == ids &&
      (bags.splits.dtype == DType::kInt32 ? NeverFall(bags.splits.As<int32_t>(), bags.count)
                                          : NeverFall(bags.splits.As<int64_t>(), bags.count))) {
    return {};
  }
  for (int64_t bag = 0, previous = 0; bag <= bags.count; ++bag) {
    const int64_t split = bags.splits.GetInteger(bag);
    const bool falls_short = bag == bags.count && split < ids && !skip_bad_ids;
    if (split < previous || split > (bag == 0 ? 0 : ids) || falls_short) {
      return InvalidArgument("splits[", bag, "] = ", split, ", but splits must rise from 0 to the ",
                             ids, " ids.");
    }
    previous = split;
  }
  return {};
}

Status Grouping::AddBags(const Bags& bags) {
  TSO_RETURN_IF_ERROR(bag_of_.Allocate(entries_.count));
  for (int64_t bag = 0, position = 0; bag < bags.count; ++bag) {
    const int64_t end = bag + 1 < bags.count ? bags.splits.GetInteger(bag + 1) : entries_.count;
    while (position < end) bag_of_.get()[position++] = bag;
  }
  entries_.bag_of = bag_of_.get();
  return {};
}

Status Grouping::AddOwnRows(int64_t rows) {
  TSO_RETURN_IF_ERROR(bag_of_.Allocate(entries_.count));
  for (int64_t j = 0; j < entries_.count; ++j) {
    bag_of_.get()[entries_.Position(j)] = Min(entries_.Key(j), rows - 1);
  }
  entries_.bag_of = bag_of_.get();
  return {};
}

Status Grouping::Build(const Region& region, const Buffer& indices, bool skip_bad_ids, bool sort) {
  entries_.count = region.ids;
  if (region.Count() == 0) return skip_bad_ids ? Status{} : CheckIds(region, indices);
  if (!region.gathered) return {};

  TSO_RETURN_IF_ERROR(words_.Allocate(region.ids));
  entries_.words = words_.get();
  entries_.position_bits = BitsFor(region.ids - 1);
  const auto pack = [&](auto key_at) {
    return Pack(entries_, region.keyed.count, words_.get(), key_at);
  };
  Survey survey;
  if (region.coordinates != 1) {
    survey = pack([&](int64_t j) { return region.Key(indices, j); });
  } else if (indices.dtype == DType::kInt32) {
    survey = pack([ids = indices.As<int32_t>()](int64_t j) { return int64_t{ids[j]}; });
  } else {
    survey = pack([ids = indices.As<int64_t>()](int64_t j) { return ids[j]; });
  }
  if (!survey.in_range && !skip_bad_ids) return CheckIds(region, indices);
  if (!sort) return {};

  if (!survey.ascending) TSO_RETURN_IF_ERROR(Sort(BitsFor(region.keyed.count)));
  for (int64_t j = 1; j < entries_.count && !entries_.may_repeat; ++j) {
    entries_.may_repeat = entries_.Key(j) == entries_.Key(j - 1);
  }
  return {};
}

// A stable radix sort on only the bits that a key can have.
Status Grouping::Sort(int key_bits) {
  const int64_t count = entries_.count;
  if (count < kSmallestRadix) {
    std::sort(words_.get(), words_.get() + count);
    return {};
  }
  TSO_RETURN_IF_ERROR(spare_.Allocate(count));
  const int passes = CeilDiv(key_bits, std::min(kMaxDigitBits, BitsFor(count)));
  const int digit_bits = CeilDiv(key_bits, passes);
  const uint64_t mask = (uint64_t{1} << digit_bits) - 1;
  for (int low = 0; low < key_bits; low += digit_bits) {
    const int shift = entries_.position_bits + low;
    const uint64_t* __restrict from = words_.get();
    uint64_t* __restrict to = spare_.get();
    int64_t next[1 << kMaxDigitBits];
    std::fill_n(next, mask + 1, 0);
    for (int64_t j = 0; j < count; ++j) ++next[from[j] >> shift & mask];
    for (uint64_t digit = 0, start = 0; digit <= mask; ++digit) {
      start += std::exchange(next[digit], start);
    }
    for (int64_t j = 0; j < count; ++j) to[next[from[j] >> shift & mask]++] = from[j];
    std::swap(words_, spare_);
  }
  spare_ = {};
  entries_.words = words_.get();
  return {};
}

Status Grouping::CheckDistinct(const Region& region, const Buffer& indices) const {
  for (int64_t j = 0; entries_.may_repeat && j < entries_.count; ++j) {
    if (entries_.IsFirst(j) || entries_.Key(j) >= region.keyed.count) continue;
    return InvalidArgument(DescribeId(region, indices, entries_.Position(j)), " repeats indices[",
                           entries_.Position(j - 1),
                           "], so slots shaped like the region would hold its state twice. "
                           "Use distinct ids, or slot_layout=\"parent\".");
  }
  return {};
}

}  // namespace tso::cpu
