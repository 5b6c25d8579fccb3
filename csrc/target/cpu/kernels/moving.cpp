#include "target/cpu/kernels/moving.h"

#include <cstring>

#include "target/cpu/kernels/vectors.h"

namespace systole::target::cpu {
namespace {

// A square of this side uses whole lines of the cache, if its elements are words.
constexpr int64_t kSide = 16, kStripLength = 256;

// Element (i, j) is at `from[i + j * from_pitch]`, and goes to `to[i * to_pitch + j]`. Both counts
// are from 4 to kSide.
template <class Item>
[[gnu::always_inline]] inline void transpose_square(const Item* from, int64_t from_pitch,
                                                    int64_t rows, int64_t columns, Item* to,
                                                    int64_t to_pitch) {
  // Lines that are far apart are streams of their own, too many for the processor to foresee.
  const int64_t ahead = from_pitch > kStripLength ? 2 * kSide : 2 * kSide * from_pitch;
  std::array<std::array<Item, kSide>, kSide> square;
  for (int64_t next_j = 0; next_j < columns; next_j += 4) {
    const int64_t j = std::min(next_j, columns - 4);
    for (int k = 0; k < 4; ++k) __builtin_prefetch(from + (j + k) * from_pitch + ahead);
#pragma GCC unroll 4
    for (int64_t next_i = 0; next_i < rows; next_i += 4) {
      const int64_t i = std::min(next_i, rows - 4);
      const auto line = [&](int k) {
        return load<Vector<Item, 4>>(from + i + (j + k) * from_pitch);
      };
      store_transposed(line(0), line(1), line(2), line(3), square[i].data() + j, kSide);
    }
  }
  for (int64_t i = 0; i < rows; ++i, to += to_pitch) {
    __builtin_prefetch(to + (to_pitch > kStripLength ? 2 * kSide : kSide * to_pitch), 1);
    std::memcpy(to, &square[i], columns * sizeof(Item));
  }
}

template <class Item>
void copy_matrix(const Item* from, Axis rows, Axis columns, Item* to, int64_t to_pitch) {
  if (rows.stride == 1 && std::min(rows.size, columns.size) >= 4) {
    const int64_t height = std::min(kSide, rows.size), width = std::min(kSide, columns.size);
    // The last square of each line moves back to fit.
    for (int64_t next_i = 0; next_i < rows.size; next_i += kSide) {
      for (int64_t next_j = 0; next_j < columns.size; next_j += kSide) {
        const int64_t i = std::min(next_i, rows.size - height),
                      j = std::min(next_j, columns.size - width);
        const Item* const corner = from + i + j * columns.stride;
        if (height == kSide && width == kSide) {
          transpose_square(corner, columns.stride, kSide, kSide, to + i * to_pitch + j, to_pitch);
        } else {
          transpose_square(corner, columns.stride, height, width, to + i * to_pitch + j, to_pitch);
        }
      }
    }
    return;
  }
  for (int64_t i = 0; i < rows.size; ++i, from += rows.stride, to += to_pitch) {
    if (columns.stride == 1) {
      std::memcpy(to, from, columns.size * sizeof(Item));
    } else {
      for (int64_t j = 0; j < columns.size; ++j) to[j] = from[j * columns.stride];
    }
  }
}

// The columns are the result's last axis, and the rows the axis that is adjacent in the operand.
template <class Item>
void copy_all(Copy copy, const Item* from, Item* to, const pjrt::ffi::Workers& workers) {
  for (const Copy::Gap& gap : copy.gaps) {
    for (int64_t i = 0; i < gap.repeats.size; ++i)
      std::fill_n(to + gap.offset + i * gap.repeats.stride, gap.length, 0);
  }
  const auto take = [](Axes& axes, int64_t index) {
    if (index < 0) return Axis{1, 0};
    const Axis axis = axes[index];
    axes.erase(axes.begin() + index);
    return axis;
  };
  const Axis columns = take(copy.from, std::ssize(copy.from) - 1);
  copy.to.pop_back();
  const int64_t adjacent =
      std::min(std::ranges::find(copy.from, 1, &Axis::stride) - copy.from.begin(),
               std::ssize(copy.from) - 1);
  const Axis rows = take(copy.from, adjacent);
  const int64_t to_pitch = take(copy.to, adjacent).stride;
  const int64_t down = divide_up(rows.size, kStripLength),
                across =
                    divide_up(columns.size, columns.stride == 1 ? 16 * kStripLength : kStripLength);
  const auto copy_strips = [&](int64_t first, int64_t end) {
    for (int64_t strip = first; strip < end; ++strip) {
      const int64_t row = strip % down, column = strip / down % across,
                    matrix = strip / down / across;
      const int64_t i = rows.size * row / down, j = columns.size * column / across;
      copy_matrix(from + copy.from_offset + offset_at(copy.from, matrix) + i * rows.stride +
                      j * columns.stride,
                  {rows.size * (row + 1) / down - i, rows.stride},
                  {columns.size * (column + 1) / across - j, columns.stride},
                  to + copy.to_offset + offset_at(copy.to, matrix) + i * to_pitch + j, to_pitch);
    }
  };
  share_out(workers, size_of(copy.from) * down * across, rows.size / down * (columns.size / across),
            copy_strips);
}

template <int kLanes>
void add_floats(std::byte* to, const std::byte* from) {
  using Floats = Vector<float, kLanes>;
  store(to, load<Floats>(to) + load<Floats>(from));
}

template <int kLanes>
void add_bfloat16(std::byte* to, const std::byte* from) {
  using Words = Vector<Word, kLanes>;
  using Narrow = Vector<uint16_t, kLanes>;
  const auto widened = [](const std::byte* address) {
    return __builtin_bit_cast(Vector<float, kLanes>,
                              __builtin_convertvector(load<Narrow>(address), Words) << 16);
  };
  // A NaN has no bits in its lower half here, so rounding to the nearest even leaves it one.
  const auto bits = __builtin_bit_cast(Words, widened(to) + widened(from));
  store(to, __builtin_convertvector((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, Narrow));
}

void update_row(RowUpdate update, std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t i = 0;
  switch (update) {
    case RowUpdate::replace:
      std::memcpy(to, from, bytes);
      return;
    case RowUpdate::add_f32:
      for (; i + 16 <= bytes; i += 16) add_floats<4>(to + i, from + i);
      for (; i < bytes; i += 4) add_floats<1>(to + i, from + i);
      return;
    case RowUpdate::add_bf16:
      for (; i + 8 <= bytes; i += 8) add_bfloat16<4>(to + i, from + i);
      for (; i < bytes; i += 2) add_bfloat16<1>(to + i, from + i);
      return;
  }
}

}  // namespace

Dims Copy::numbers() const {
  Dims all{item_size, from_offset, to_offset};
  append(from, all);
  append(to, all);
  for (const Gap& gap : gaps)
    all.insert(all.end(), {gap.offset, gap.length, gap.repeats.size, gap.repeats.stride});
  return all;
}

void copy_strided(const pjrt::ffi::Call& call, NumberReader in) {
  Copy copy{in.number(), in.number(), in.number(), in.axes(), in.axes(), {}};
  while (!in.is_at_end())
    copy.gaps.push_back({in.number(), in.number(), {in.number(), in.number()}});
  const auto as = [&]<class Item>(Item* to) {
    copy_all(copy, static_cast<const Item*>(call.operands[0]), to, call.workers);
  };
  copy.item_size == sizeof(uint16_t) ? as(static_cast<uint16_t*>(call.results[0]))
                                     : as(static_cast<uint32_t*>(call.results[0]));
}

// Each thread has its own rows of the table, and updates them in the order of the indices.
void scatter_rows(const pjrt::ffi::Call& call, NumberReader in) {
  constexpr int64_t kLeastTaskBytes = 256 << 10, kBatch = 512, kAhead = 4, kFetchedBytes = 256;
  const auto update = static_cast<RowUpdate>(in.number());
  const int64_t rows = in.number(), count = in.number(), bytes = in.number();
  auto* const table = static_cast<std::byte*>(call.results[0]);
  const auto* const indices = static_cast<const int32_t*>(call.operands[1]);
  const auto* updates = static_cast<const std::byte*>(call.operands[2]);
  // XLA does not know in what order a call reads, and may pass one buffer as both.
  std::vector<std::byte> copied;
  if (updates == table) {
    copied.assign(updates, updates + count * bytes);
    updates = copied.data();
  }
  const int64_t tasks =
      std::clamp<int64_t>(count * bytes / kLeastTaskBytes, 1, call.workers.threads);
  call.workers.run(tasks, [&](int64_t task) {
    const int64_t low = rows * task / tasks, high = rows * (task + 1) / tasks;
    std::array<int64_t, kBatch> own{};
    for (int64_t first = 0; first < count; first += kBatch) {
      int64_t found = 0;
      for (int64_t i = first; i < std::min(first + kBatch, count); ++i) {
        own[found] = i;
        found += indices[i] >= low && indices[i] < high ? 1 : 0;
      }
      for (int64_t i = 0; i < found; ++i) {
        const int64_t later = own[std::min(i + kAhead, found - 1)];
        for (int64_t byte = 0; byte < std::min(bytes, kFetchedBytes); byte += 64) {
          __builtin_prefetch(table + indices[later] * bytes + byte, 1);
          __builtin_prefetch(updates + later * bytes + byte);
        }
        update_row(update, table + indices[own[i]] * bytes, updates + own[i] * bytes, bytes);
      }
    }
  });
}

}  // namespace systole::target::cpu
