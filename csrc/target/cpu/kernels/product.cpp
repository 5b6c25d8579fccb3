#include "target/cpu/kernels/product.h"

#include <utility>

namespace systole::target::cpu {
namespace {

// A block has at most so many steps and so many rows. A tile's rows then take 12 kB.
constexpr int64_t kBlockDepth = 512, kBlockRows = 16 * kTileRows, kMostColumns = 1024;
// Its packed columns should stay in the second level of cache.
constexpr int64_t kPanelWords = 128 << 10;
// Blocks for few rows are not packed, and those for lanes are read once for each tile.
constexpr int64_t kFewRowsDepth = 4096, kLaneDepth = 64;
// Shorter blocks round less, and a small product does not notice their cost.
constexpr int64_t kShortDepth = 64, kSmallWork = 1 << 20;
// Up to here, packing the columns takes longer than multiplying them.
constexpr int64_t kMostFewRows = 16;
// About the multiplications that waking a thread costs.
constexpr int64_t kLeastTaskWork = 1 << 19;
// So that the threads end at about the same time.
constexpr int64_t kTasksPerThread = 2;

// The size of equal pieces of `total`, as a multiple of `unit`.
constexpr int64_t share_of(int64_t total, int64_t pieces, int64_t unit) {
  return std::max<int64_t>(divide_up(total, std::max<int64_t>(pieces, 1) * unit), 1) * unit;
}

// Each thread keeps its own.
struct Scratch {
  static Scratch& get() {
    thread_local const std::unique_ptr<Scratch> scratch(new Scratch);
    return *scratch;
  }

  alignas(64) std::array<Word, kPanelWords> panels;
  alignas(64) std::array<Word, kMostFewRows*(kFewRowsDepth + 16)> rows;
  std::array<int64_t, 2 * kBlockDepth> left_steps, right_steps, packed_steps;
  std::array<int64_t, kFewRowsDepth> adjacent = counted();
  std::array<int64_t, kMostColumns> columns;
  std::array<int64_t, kBlockRows> left_rows, packed_rows, result_rows;

 private:
  static std::array<int64_t, kFewRowsDepth> counted() {
    std::array<int64_t, kFewRowsDepth> numbers{};
    for (int64_t i = 0; i < kFewRowsDepth; ++i) numbers[i] = i;
    return numbers;
  }
};

struct Span {
  int64_t first, count;

  // Piece `index`, of those of `size`.
  Span piece(int64_t index, int64_t size) const {
    return {first + index * size, std::clamp<int64_t>(count - index * size, 0, size)};
  }
};

// The part of one product that one thread does.
struct Task {
  const Product& product;
  const std::byte *left, *right;
  Word* result;
  Span rows, columns, depth;
};

// Each step through such rows touches other lines of the cache.
bool is_transposed(const Matrices& rows) {
  return !rows.lines.empty() && rows.lines.back().stride == 1 && !is_adjacent(rows.depth);
}

// Whether each two steps through these rows are one word, at a whole number of words from the
// first.
bool lies_in_pairs(const Product& product) {
  const Axes& depth = product.left.depth;
  const auto is_even = [](const Axis& axis) { return axis.stride % 2 == 0; };
  return !depth.empty() && depth.back().stride == 1 && depth.back().size % 2 == 0 &&
         std::all_of(depth.begin(), depth.end() - 1, is_even) &&
         std::ranges::all_of(product.left.lines, is_even);
}

class Multiplier {
 public:
  Multiplier(const Products& products, const Tiles& tiles)
      : products_(products),
        tiles_(tiles),
        left_(routines(products.left)),
        right_(routines(products.right)) {
    const Product& first = products.parts[0];
    batch_ = products.by_lanes ? 1 : size_of(first.left.batch);
    columns_ = size_of(products.by_lanes ? first.left.batch : first.right.lines);
    for (const Product& part : products.parts) {
      rows_ = std::max(rows_, size_of(part.left.lines));
      depth_ = std::max(depth_, divide_up(size_of(part.left.depth), products.pieces));
    }
    has_few_rows_ = !products.by_lanes && products.parts.size() == 1 && products.left != i8 &&
                    rows_ <= kMostFewRows && depth_ >= 32 && is_adjacent(first.left.depth) &&
                    is_adjacent(first.right.depth);
    if (products.left == bf16 && products.right == bf16 && tiles.bfloat16_pairs.multiply != nullptr)
      left_ = right_ = &tiles.bfloat16_pairs;
    reads_pairs_ = left_ == &tiles.bfloat16_pairs && !has_few_rows_ && depth_ % 2 == 0 &&
                   std::ranges::all_of(products.parts, lies_in_pairs);
    packs_rows_ = !reads_pairs_ && (products.left != f32 || is_transposed(first.left));
    const bool is_small = matrix_count() * rows_ * columns_ <= kSmallWork / (depth_ + 1);
    const int64_t most = products.by_lanes ? kLaneDepth
                         : has_few_rows_   ? kFewRowsDepth
                         : is_small        ? kShortDepth
                                           : kBlockDepth * left_->depth_per_word;
    block_depth_ = share_of(depth_, divide_up(depth_, most), 16);
  }

  void run(const void* left, const void* right, void* result, const pjrt::ffi::Workers& workers) {
    const int64_t wanted = divide(workers.threads);
    const int64_t count = task_count(), groups = std::min(count, wanted == 1 ? 1 : 8 * wanted);
    workers.run(groups, [&](int64_t group) {
      for (int64_t i = count * group / groups; i < count * (group + 1) / groups; ++i)
        perform(task_at(i, left, right, result));
    });
  }

 private:
  const Routines* routines(DType dtype) const {
    if (dtype == i8) return products_.left == i8 ? &tiles_.int8_pairs : &tiles_.int8;
    if (dtype == f8e4m3fn) return &tiles_.float8;
    return dtype == f32 ? &tiles_.float32 : &tiles_.bfloat16;
  }

  int64_t matrix_count() const { return std::ssize(products_.parts) * products_.pieces * batch_; }
  int64_t task_count() const {
    return matrix_count() * divide_up(rows_, task_rows_) * divide_up(columns_, task_columns_);
  }

  // Chooses the size of a task, and returns how many are worth having.
  int64_t divide(int64_t threads) {
    const int64_t width = tiles_.panel_width;
    const int64_t words = block_depth_ / left_->depth_per_word;
    const bool packs = !products_.by_lanes && !has_few_rows_;
    const int64_t most_columns =
        packs ? std::min(kMostColumns, kPanelWords / words / width * width) : kMostColumns;
    // With few rows, or by lanes, the time goes into reading.
    const double work = static_cast<double>(matrix_count()) * static_cast<double>(columns_) *
                        static_cast<double>(depth_ + 8) *
                        static_cast<double>(products_.by_lanes ? 2 * rows_ : rows_ + 16);
    const auto wanted = static_cast<int64_t>(
        std::clamp(work / kLeastTaskWork, 1.0,
                   threads == 1 ? 1.0 : static_cast<double>(kTasksPerThread * threads)));
    int64_t across = divide_up(columns_, most_columns), down = 1;
    while (true) {
      task_rows_ = share_of(rows_, down, kTileRows);
      task_columns_ = share_of(columns_, across, width);
      const bool can_cut_rows = task_rows_ > kTileRows && !has_few_rows_;
      const bool can_cut_columns = task_columns_ > width;
      if (task_count() >= wanted || (!can_cut_rows && !can_cut_columns)) return wanted;
      // Each task packs its columns, which costs more than reading its rows.
      const bool prefers_rows = products_.by_lanes
                                    ? task_rows_ > depth_
                                    : task_rows_ > (packs_rows_ ? 2 : 8) * task_columns_;
      int64_t& count = can_cut_rows && (prefers_rows || !can_cut_columns) ? down : across;
      count += 1 + count / 8;
    }
  }

  Task task_at(int64_t index, const void* left, const void* right, void* result) const {
    const auto take = [&](int64_t count) { return std::exchange(index, index / count) % count; };
    const int64_t across = take(divide_up(columns_, task_columns_));
    const int64_t down = take(divide_up(rows_, task_rows_));
    const int64_t matrix = take(batch_), piece = take(products_.pieces);
    const Product& product = products_.parts[index];
    const auto start = [&](const Matrices& all) {
      return all.offset + offset_at(all.batch, matrix);
    };
    const Span columns = Span{0, columns_}.piece(across, task_columns_);
    return {
        product,
        static_cast<const std::byte*>(left) + start(product.left) * item_size(products_.left),
        static_cast<const std::byte*>(right) + start(product.right) * item_size(products_.right),
        static_cast<Word*>(result) + start(product.result) + piece * products_.piece_stride +
            columns.first,
        Span{0, size_of(product.left.lines)}.piece(down, task_rows_),
        columns,
        Span{0, size_of(product.left.depth)}.piece(piece, depth_)};
  }

  void perform(const Task& task) const {
    if (task.rows.count == 0) return;
    Scratch& scratch = Scratch::get();
    const Matrices &left = task.product.left, &right = task.product.right;
    Block rows{task.left, scratch.left_rows.data()};
    Block columns{task.right, scratch.columns.data(), task.columns.count};
    if (products_.by_lanes) {
      rows.data = task.left + task.columns.first * sizeof(float);
      columns.data = task.right + task.columns.first * sizeof(float);
    } else {
      list_offsets(right.lines, task.columns.first, columns.count, scratch.columns.data());
    }
    // With no depth, one block writes the zeros.
    for (int64_t block = 0; block == 0 || block * block_depth_ < task.depth.count; ++block) {
      const Span depth = task.depth.piece(block, block_depth_);
      rows.depth = columns.depth = depth.count;
      if (has_few_rows_) {
        rows.data = task.left + depth.first * item_size(products_.left);
        columns.data = task.right + depth.first * item_size(products_.right);
        rows.steps = columns.steps = scratch.adjacent.data();
      } else {
        rows.steps = list_offsets(left.depth, depth.first, depth.count, scratch.left_steps.data());
        columns.steps =
            list_offsets(right.depth, depth.first, depth.count, scratch.right_steps.data());
        if (!products_.by_lanes) right_->pack_columns(columns, scratch.panels.data());
      }
      for (int64_t i = 0; i * kBlockRows < task.rows.count; ++i) {
        const auto [first, count] = task.rows.piece(i, kBlockRows);
        rows.count = count;
        list_offsets(left.lines, first, count, scratch.left_rows.data());
        list_offsets(task.product.result.lines, first, count, scratch.result_rows.data());
        const Sums sums{task.result, scratch.result_rows.data(), block > 0};
        if (products_.by_lanes) {
          tiles_.multiply_lanes(rows, columns, columns.count, sums);
        } else if (has_few_rows_) {
          right_->multiply_few(as_words(rows, left, scratch), columns, sums);
        } else {
          right_->multiply(as_words(rows, left, scratch), scratch.panels.data(), columns.count,
                           sums);
        }
      }
    }
  }

  Block as_words(const Block& rows, const Matrices& left, Scratch& scratch) const {
    if (!packs_rows_ && !reads_pairs_) return rows;
    const int64_t words = divide_up(rows.depth, left_->depth_per_word);
    Block packed{scratch.rows.data(), scratch.packed_rows.data(), rows.count,
                 scratch.adjacent.data(), words};
    if (reads_pairs_) {
      for (int64_t i = 0; i < rows.count; ++i) scratch.packed_rows[i] = rows.lines[i] / 2;
      for (int64_t k = 0; k < words; ++k) scratch.packed_steps[k] = rows.steps[2 * k] / 2;
      packed.data = rows.data;
      packed.steps = scratch.packed_steps.data();
    } else if (is_transposed(left)) {
      left_->interleave_rows(rows, scratch.rows.data());
      for (int64_t i = 0; i < rows.count; ++i)
        scratch.packed_rows[i] = i / kTileRows * kTileRows * words + i % kTileRows;
      for (int64_t k = 0; k < words; ++k) scratch.packed_steps[k] = k * kTileRows;
      packed.steps = scratch.packed_steps.data();
    } else {
      // Rows a power of two apart would compete for the same places in the cache.
      const int64_t pitch = divide_up(words, 16) * 16 + 16;
      left_->copy_rows(rows, scratch.rows.data(), pitch);
      for (int64_t i = 0; i < rows.count; ++i) scratch.packed_rows[i] = i * pitch;
    }
    return packed;
  }

  const Products& products_;
  const Tiles& tiles_;
  const Routines *left_, *right_;
  // The rows and the depth are the most of any part and piece.
  int64_t batch_, columns_, rows_ = 0, depth_ = 0;
  bool has_few_rows_, reads_pairs_, packs_rows_;
  int64_t block_depth_, task_rows_ = 0, task_columns_ = 0;
};

}  // namespace

Dims Products::numbers() const {
  Dims all{static_cast<int64_t>(left), static_cast<int64_t>(right), by_lanes ? 1 : 0, pieces,
           piece_stride};
  for (const Product& part : parts) {
    for (const Matrices* matrices : {&part.left, &part.right, &part.result}) {
      all.push_back(matrices->offset);
      for (const Axes* axes : {&matrices->batch, &matrices->lines, &matrices->depth})
        append(merged(*axes), all);
    }
  }
  return all;
}

Products Products::from(NumberReader in) {
  Products products{static_cast<DType>(in.number()), static_cast<DType>(in.number()),
                    in.number() != 0, in.number(), in.number()};
  const auto matrices = [&] { return Matrices{in.number(), in.axes(), in.axes(), in.axes()}; };
  while (!in.is_at_end()) products.parts.push_back({matrices(), matrices(), matrices()});
  return products;
}

void multiply(const Products& products, const void* left, const void* right, void* result,
              const pjrt::ffi::Workers& workers, const Tiles& tiles) {
  Multiplier(products, tiles).run(left, right, result, workers);
}

void multiply(const pjrt::ffi::Call& call, NumberReader in) {
  Products products = Products::from(in);
  if (call.operands.size() >= 4) {
    products.parts[0].left.offset += *static_cast<const int64_t*>(call.operands[2]);
    products.parts[0].right.offset += *static_cast<const int64_t*>(call.operands[3]);
  }
  multiply(products, call.operands[0], call.operands[1], call.results[0], call.workers,
           host_tiles());
}

}  // namespace systole::target::cpu
