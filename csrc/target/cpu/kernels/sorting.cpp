#include "target/cpu/kernels/sorting.h"

#include <bit>
#include <numeric>
#include <utility>
#include <vector>

namespace systole::target::cpu {
namespace {

// A shorter row is not worth a table of digits.
constexpr int64_t kLeastRadixLength = 64;
// Sorting an element takes as long as copying so many.
constexpr int64_t kCost = 16;

// The leading 32 bits in which a row's keys differ, above the key's place.
using Item = uint64_t;

// Least significant digit first. The items start in the order of their places.
void radix_sort(std::vector<Item>& items, std::vector<Item>& spare, int bits) {
  const int widest = items.size() < 4096 ? 8 : 11;
  const int passes = (bits + widest - 1) / widest;
  std::array<uint32_t, 1 << 11> starts{};
  spare.resize(items.size());
  for (int pass = 0; pass < passes; ++pass) {
    const auto digit = [&](Item item) {
      return item >> (32 + pass * widest) & ((1U << widest) - 1);
    };
    const auto end = starts.begin() + (1 << widest);
    std::fill(starts.begin(), end, 0);
    for (const Item item : items) ++starts[digit(item)];
    std::exclusive_scan(starts.begin(), end, starts.begin(), 0U);
    for (const Item item : items) spare[starts[digit(item)]++] = item;
    items.swap(spare);
  }
}

template <class Key>
void order_row(std::span<const Key> keys, int32_t* places, std::vector<Item>& items,
               std::vector<Item>& spare) {
  const auto [least, most] = std::ranges::minmax(keys);
  const auto above_least = [least = least](Key key) {
    return static_cast<uint64_t>(key) - static_cast<uint64_t>(least);
  };
  const auto bits = static_cast<int>(std::bit_width(above_least(most)));
  const int dropped = std::max(bits - 32, 0);
  items.resize(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) items[i] = above_least(keys[i]) >> dropped << 32 | i;
  if (std::ssize(keys) < kLeastRadixLength) {
    std::ranges::sort(items);
  } else {
    radix_sort(items, spare, bits - dropped);
  }
  for (size_t i = 0; i < items.size(); ++i) places[i] = static_cast<int32_t>(items[i]);
  // Keys that agree in their leading bits are told apart by the rest.
  for (size_t first = 0, end = 1; dropped > 0 && first < items.size(); first = end++) {
    while (end < items.size() && items[end] >> 32 == items[first] >> 32) ++end;
    if (end - first == 1) continue;
    std::sort(places + first, places + end,
              [&](int32_t a, int32_t b) { return std::pair(keys[a], a) < std::pair(keys[b], b); });
  }
}

// The higher a float's bits rank, and then the earlier it is, the greater.
Item ranked(int32_t bits, int64_t place) {
  const auto order = static_cast<uint32_t>(bits ^ (bits >> 31 | INT32_MIN));
  return Item{order} << 32 | static_cast<uint32_t>(~place);
}

// Far into a long row, hardly any block has a candidate. This finds that out in vectors. A later
// float that only equals the bar's does not beat it.
constexpr int64_t kBlock = 16;
bool has_better(const int32_t* block, Item bar) {
  const auto least = static_cast<int32_t>(bar >> 32 ^ 0x80000000U);
  int32_t found = 0;
  for (int64_t i = 0; i < kBlock; ++i)
    found |= (block[i] ^ (block[i] >> 31 & INT32_MAX)) > least ? -1 : 0;
  return found != 0;
}

// Candidates pile up until there are several times as many as wanted, and only then are the best
// kept.
void find_best(std::span<const int32_t> row, int64_t k, int32_t* places, std::vector<Item>& items) {
  const int64_t room = std::min(2 * k + 64, std::ssize(row) + 1);
  items.resize(room);
  int64_t count = 0;
  Item bar = 0;
  const auto keep_best = [&] {
    std::nth_element(items.begin(), items.begin() + k - 1, items.begin() + count, std::greater<>());
    count = k;
    bar = items[k - 1];
  };
  for (int64_t start = 0; start < std::ssize(row); start += kBlock) {
    const int64_t end = std::min(start + kBlock, std::ssize(row));
    if (bar != 0 && end - start == kBlock && !has_better(&row[start], bar)) continue;
    for (int64_t i = start; i < end; ++i) {
      items[count] = ranked(row[i], i);
      count += items[count] > bar ? 1 : 0;
      if (count == room) keep_best();
    }
  }
  keep_best();
  std::sort(items.begin(), items.begin() + k, std::greater<>());
  for (int64_t i = 0; i < k; ++i) places[i] = static_cast<int32_t>(~items[i]);
}

}  // namespace

void order_rows(const pjrt::ffi::Call& call, NumberReader in) {
  const int64_t key_size = in.number(), count = in.number(), length = in.number();
  share_out(call.workers, count, length * kCost, [&](int64_t first, int64_t end) {
    std::vector<Item> items, spare;
    for (int64_t start = first * length; start < end * length; start += length) {
      const auto order = [&]<class Key>(const Key* keys) {
        order_row<Key>({keys + start, keys + start + length},
                       static_cast<int32_t*>(call.results[0]) + start, items, spare);
      };
      key_size == sizeof(int32_t) ? order(static_cast<const int32_t*>(call.operands[0]))
                                  : order(static_cast<const int64_t*>(call.operands[0]));
    }
  });
}

void find_top(const pjrt::ffi::Call& call, NumberReader in) {
  const int64_t count = in.number(), length = in.number(), k = in.number();
  share_out(call.workers, count, length * 4, [&](int64_t first, int64_t end) {
    std::vector<Item> items;
    for (int64_t row = first; row < end; ++row) {
      const int32_t* const start = static_cast<const int32_t*>(call.operands[0]) + row * length;
      find_best({start, start + length}, k, static_cast<int32_t*>(call.results[0]) + row * k,
                items);
    }
  });
}

}  // namespace systole::target::cpu
