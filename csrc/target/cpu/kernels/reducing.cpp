#include "target/cpu/kernels/reducing.h"

#include <limits>

#include "target/cpu/kernels/vectors.h"

namespace systole::target::cpu {
namespace {

using Floats = Vector<float, 4>;

// Sums go by blocks, whose totals are added in double. So rounding does not grow with the length.
constexpr int64_t kBlockRuns = 16, kBlockLength = 1024, kMostColumns = 512;
// Fewer results than this are too few to share among threads, so their runs are cut into pieces.
constexpr int64_t kFewResults = 16, kPieceElements = 128 << 10;

struct Sum {
  static constexpr float kNone = 0;
  static auto of(auto a, auto b) { return a + b; }
};
struct Largest {
  static constexpr float kNone = -std::numeric_limits<float>::infinity();
  static auto of(auto a, auto b) { return b > a ? b : a; }
};

template <class Op>
float fold_run(const float* x, int64_t count) {
  constexpr int kVectors = 8;
  std::array<Floats, kVectors> totals;
  totals.fill(Floats{} + Op::kNone);
  int64_t i = 0;
  for (; i + 4 * kVectors <= count; i += 4 * kVectors) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) totals[j] = Op::of(totals[j], load<Floats>(x + i + 4 * j));
  }
  Floats all = Op::of(Op::of(Op::of(totals[0], totals[1]), Op::of(totals[2], totals[3])),
                      Op::of(Op::of(totals[4], totals[5]), Op::of(totals[6], totals[7])));
  for (; i + 4 <= count; i += 4) all = Op::of(all, load<Floats>(x + i));
  float total = Op::of(Op::of(all[0], all[1]), Op::of(all[2], all[3]));
  for (; i < count; ++i) total = Op::of(total, x[i]);
  return total;
}

// Adds the runs at `offsets` to the totals from `column` on, and returns where whole tiles end.
template <class Op, int kLanes, int kVectors>
int64_t fold_columns(const float* x, std::span<const int64_t> offsets, int64_t column, int64_t end,
                     double* totals) {
  using Lanes = Vector<float, kLanes>;
  using Wide = Vector<double, kLanes>;
  for (; column + kLanes * kVectors <= end; column += kLanes * kVectors) {
    std::array<Lanes, kVectors> block;
    block.fill(Lanes{} + Op::kNone);
    for (const int64_t offset : offsets) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j)
        block[j] = Op::of(block[j], load<Lanes>(x + offset + column + j * kLanes));
    }
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      double* const total = totals + column + j * kLanes;
      store(total, Op::of(load<Wide>(total), __builtin_convertvector(block[j], Wide)));
    }
  }
  return column;
}

// A unit is one result, or up to kMostColumns adjacent ones. It has `steps` to go through: runs, or
// else their blocks.
template <class Op>
class Folder {
 public:
  Folder(const Fold& fold, const float* x)
      : fold_(fold),
        x_(x + fold.offset),
        columns_(fold.keeps_runs ? fold.width : 1),
        across_(divide_up(columns_, kMostColumns)),
        blocks_(fold.keeps_runs ? 1 : divide_up(fold.width, kBlockLength)),
        steps_(size_of(fold.reduced) * blocks_) {}

  void run(float* results, const pjrt::ffi::Workers& workers) const {
    const int64_t units = size_of(fold_.kept) * across_;
    const int64_t elements = size_of(fold_.reduced) * fold_.width / across_;
    const int64_t pieces =
        units >= kFewResults ? 1 : std::clamp<int64_t>(elements / kPieceElements, 1, kFewResults);
    std::vector<Totals> partial(pieces > 1 ? units * pieces : 0);
    const auto write = [&](int64_t unit, const Totals& totals) {
      std::copy_n(totals.begin(), width_of(unit),
                  results + unit / across_ * columns_ + start_of(unit));
    };
    share_out(workers, units * pieces, elements / pieces / 2, [&](int64_t first, int64_t end) {
      Totals totals;
      for (int64_t i = first; i < end; ++i) {
        const int64_t piece = i % pieces;
        add_up(i / pieces, steps_ * piece / pieces, steps_ * (piece + 1) / pieces,
               pieces > 1 ? partial[i] : totals);
        if (pieces == 1) write(i, totals);
      }
    });
    for (int64_t unit = 0; pieces > 1 && unit < units; ++unit) {
      Totals& totals = partial[unit * pieces];
      for (int64_t piece = 1; piece < pieces; ++piece) {
        for (int64_t j = 0; j < width_of(unit); ++j)
          totals[j] = Op::of(totals[j], partial[unit * pieces + piece][j]);
      }
      write(unit, totals);
    }
  }

 private:
  using Totals = std::array<double, kMostColumns>;

  int64_t start_of(int64_t unit) const { return unit % across_ * kMostColumns; }
  int64_t width_of(int64_t unit) const { return std::min(kMostColumns, columns_ - start_of(unit)); }

  void add_up(int64_t unit, int64_t first, int64_t end, Totals& totals) const {
    const float* const x = x_ + offset_at(fold_.kept, unit / across_) + start_of(unit);
    const int64_t width = width_of(unit);
    std::fill_n(totals.begin(), width, Op::kNone);
    for (int64_t step = first; !fold_.keeps_runs && step < end; ++step) {
      const int64_t start = step % blocks_ * kBlockLength;
      const double block = fold_run<Op>(x + offset_at(fold_.reduced, step / blocks_) + start,
                                        std::min(kBlockLength, fold_.width - start));
      totals[0] = Op::of(totals[0], block);
    }
    std::array<int64_t, kBlockRuns> listed;
    for (int64_t step = first; fold_.keeps_runs && step < end; step += kBlockRuns) {
      const int64_t count = std::min(kBlockRuns, end - step);
      const std::span offsets(list_offsets(fold_.reduced, step, count, listed.data()), count);
      int64_t column = fold_columns<Op, 4, 8>(x, offsets, 0, width, totals.data());
      column = fold_columns<Op, 4, 1>(x, offsets, column, width, totals.data());
      fold_columns<Op, 1, 1>(x, offsets, column, width, totals.data());
    }
  }

  const Fold& fold_;
  const float* x_;
  int64_t columns_, across_, blocks_, steps_;
};

// Floats add up in double, as PyTorch's do.
template <class Item, class Total>
void scan_all(const pjrt::ffi::Call& call, int64_t outer, int64_t length, int64_t inner) {
  const int64_t across = divide_up(inner, kMostColumns);
  share_out(call.workers, outer * across, 2 * length * inner / across,
            [&](int64_t first, int64_t end) {
              for (int64_t unit = first; unit < end; ++unit) {
                const int64_t column = unit % across * kMostColumns,
                              start = unit / across * length * inner + column;
                const Item* x = static_cast<const Item*>(call.operands[0]) + start;
                Item* out = static_cast<Item*>(call.results[0]) + start;
                if (inner == 1) {
                  Total total = 0;
                  for (int64_t i = 0; i < length; ++i) out[i] = static_cast<Item>(total += x[i]);
                  continue;
                }
                const int64_t width = std::min(kMostColumns, inner - column);
                std::array<Total, kMostColumns> totals;
                std::fill_n(totals.begin(), width, 0);
                for (int64_t i = 0; i < length; ++i, x += inner, out += inner) {
                  for (int64_t j = 0; j < width; ++j) out[j] = static_cast<Item>(totals[j] += x[j]);
                }
              }
            });
}

}  // namespace

Dims Fold::numbers() const {
  Dims all{sums ? 1 : 0, keeps_runs ? 1 : 0, offset, width};
  append(kept, all);
  append(reduced, all);
  return all;
}

void fold(const pjrt::ffi::Call& call, NumberReader in) {
  const Fold fold{in.number() != 0, in.number() != 0, in.number(),
                  in.number(),      in.axes(),        in.axes()};
  const auto* const x = static_cast<const float*>(call.operands[0]);
  auto* const results = static_cast<float*>(call.results[0]);
  fold.sums ? Folder<Sum>(fold, x).run(results, call.workers)
            : Folder<Largest>(fold, x).run(results, call.workers);
}

void running_sums(const pjrt::ffi::Call& call, NumberReader in) {
  const auto dtype = static_cast<DType>(in.number());
  const int64_t outer = in.number(), length = in.number(), inner = in.number();
  const auto scan = dtype == f32   ? scan_all<float, double>
                    : dtype == i32 ? scan_all<uint32_t, uint32_t>
                                   : scan_all<uint64_t, uint64_t>;
  scan(call, outer, length, inner);
}

}  // namespace systole::target::cpu
