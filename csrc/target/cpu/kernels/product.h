#pragma once

#include "target/cpu/kernels/axes.h"
#include "target/cpu/kernels/tiles.h"

// Products of matrices that lie anywhere in their arrays. With rows that overlap, these are
// convolutions too.
namespace systole::target::cpu {

// A batch of matrices in an array.
struct Matrices {
  int64_t offset = 0;
  // The lines are the left operand's and the result's rows, and the right operand's columns.
  Axes batch, lines, depth;
};

// The result has no depth, and its columns are adjacent.
struct Product {
  Matrices left, right, result;
};

struct Products {
  DType left = f32, right = f32;
  // The batch is adjacent in all three, and there is one column. The operands are f32.
  bool by_lanes = false;
  // The depth is cut into so many pieces, whose results lie this far apart.
  int64_t pieces = 1, piece_stride = 0;
  // They have one batch and one number of columns.
  std::vector<Product> parts;

  Dims numbers() const;
  static Products from(NumberReader in);
};

// The result is i32 if both operands are i8, and else f32. It does not depend on the workers.
void multiply(const Products& products, const void* left, const void* right, void* result,
              const pjrt::ffi::Workers& workers, const Tiles& tiles);
// Two more operands, if there are any, are i64 offsets into the first two.
void multiply(const pjrt::ffi::Call& call, NumberReader in);

}  // namespace systole::target::cpu
