// The tiles of every width, on any processor. Without their instruction sets they are only slower.
#include <doctest/doctest.h>

#include <bit>
#include <random>

#include "target/cpu/kernels/multiplying.h"
#include "target/cpu/kernels/product.h"

namespace systole::target::cpu {
namespace {

// What AVX-512's instruction for pairs of bfloat16 computes.
struct PairArithmetic : FloatArithmetic<16> {
  static Numbers multiply_add(Words a, Words b, Numbers sum) {
    sum = FloatArithmetic::multiply_add(a & 0xFFFF0000, b & 0xFFFF0000, sum);
    return FloatArithmetic::multiply_add(a << 16, b << 16, sum);
  }
};

// Small whole numbers, in each dtype.
struct Array {
  Array(int64_t count, std::mt19937& random) {
    for (int64_t i = 0; i < count; ++i) {
      floats.push_back(static_cast<float>(random() % 7) - 3);
      narrow.push_back(std::bit_cast<uint32_t>(floats.back()) >> 16);
      bytes.push_back(static_cast<int8_t>(floats.back()));
      const std::array<uint8_t, 7> e4m3{0xC4, 0xC0, 0xB8, 0, 0x38, 0x40, 0x44};
      tiny.push_back(e4m3.at(bytes.back() + 3));
    }
  }
  const void* as(DType dtype) const {
    if (dtype == i8) return bytes.data();
    if (dtype == f8e4m3fn) return tiny.data();
    return dtype == f32 ? static_cast<const void*>(floats.data()) : narrow.data();
  }

  std::vector<float> floats;
  std::vector<uint16_t> narrow;
  std::vector<int8_t> bytes;
  std::vector<uint8_t> tiny;
};

float element(const Array& array, const Matrices& all, int64_t matrix, int64_t line, int64_t k) {
  return array
      .floats[offset_at(all.batch, matrix) + offset_at(all.lines, line) + offset_at(all.depth, k)];
}

void check_product(const Tiles& tiles, const Products& given, std::mt19937& random) {
  const Dims numbers = given.numbers();
  const Products products = Products::from(NumberReader(numbers));
  const auto& [left, right, result] = products.parts[0];
  const int64_t batch = size_of(left.batch), depth = size_of(left.depth);
  const int64_t rows = size_of(left.lines), columns = size_of(right.lines);
  const Array a(batch * rows * depth, random), b(batch * columns * depth, random);
  std::vector<float> got(batch * rows * columns, -1), want(got.size());
  const auto in_turn = [](int64_t count, const pjrt::ffi::Workers::Task& task) {
    for (int64_t i = 0; i < count; ++i) task(i);
  };
  multiply(products, a.as(products.left), b.as(products.right), got.data(), {3, in_turn}, tiles);
  for (int64_t place = 0; place < batch * rows * columns; ++place) {
    const int64_t matrix = place / columns / rows, i = place / columns % rows, j = place % columns;
    float& sum = want[offset_at(result.batch, matrix) + offset_at(result.lines, i) + j];
    for (int64_t k = 0; k < depth; ++k)
      sum += element(a, left, matrix, i, k) * element(b, right, matrix, j, k);
  }
  CHECK(got == want);
}

TEST_CASE("tiles of each width multiply matrices in each layout") {
  Tiles paired = float_tiles<16, 4>();
  paired.bfloat16_pairs = routines_of<Bfloat16Pairs, PairArithmetic, 4>();
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto one_of = [&](const Dims& choices) { return choices[random() % choices.size()]; };
  const auto matrix = [&](int64_t lines, int64_t depth) {
    return random() % 2 == 0 ? Matrices{0, {}, {{lines, depth}}, {{depth, 1}}}
                             : Matrices{0, {}, {{lines, 1}}, {{depth, lines}}};
  };
  for (const Tiles& tiles : {host_tiles(), portable_tiles(), float_tiles<16, 4>(), paired}) {
    for (int round = 0; round < 24; ++round) {
      const int64_t rows = one_of({1, 5, 13, 20}), columns = one_of({1, 17, 50, 69});
      const int64_t depth = round % 8 < 2 ? 1031 : one_of({3, 32, 75});
      const DType dtype = round % 2 == 0 ? f32 : bf16;
      const Product product{
          matrix(rows, depth), matrix(columns, depth), {0, {}, {{rows, columns}}}};
      const DType right = round % 3 != 2 ? dtype : round < 12 ? i8 : f8e4m3fn;
      check_product(tiles, {.left = dtype, .right = right, .parts = {product}}, random);
    }
    // Few rows, with depths that end inside a vector and inside a word, and one of two blocks.
    for (const int64_t depth : {32, 50, 77, 4133}) {
      const int64_t rows = one_of({1, 6, 15}), columns = one_of({2, 4, 11});
      const Product product{{0, {}, {{rows, depth}}, {{depth, 1}}},
                            {0, {}, {{columns, depth}}, {{depth, 1}}},
                            {0, {}, {{rows, columns}}}};
      for (const DType dtype : {f32, bf16})
        check_product(tiles, {.left = dtype, .right = dtype, .parts = {product}}, random);
    }
    const int64_t lanes = 55, rows = 8, depth = 70;
    const Product by_lanes{{0, {{lanes, 1}}, {{rows, lanes}}, {{depth, rows * lanes}}},
                           {0, {{lanes, 1}}, {}, {{depth, lanes}}},
                           {0, {{lanes, 1}}, {{rows, lanes}}}};
    check_product(tiles, {.by_lanes = true, .parts = {by_lanes}}, random);
  }
}

}  // namespace
}  // namespace systole::target::cpu
