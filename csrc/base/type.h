#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace systole {

using Dims = std::vector<int64_t>;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t product(const Dims& dims);
// 0, 1, ..., end - 1, or from `begin`.
Dims range(int64_t end);
Dims range(int64_t begin, int64_t end);
bool contains(const Dims& dims, int64_t value);
// The entries at `positions`, and all the others.
Dims pick(const Dims& dims, const Dims& positions);
Dims drop(const Dims& dims, const Dims& positions);
// A copy with one entry replaced, or inserted.
Dims with(Dims dims, int64_t position, int64_t value);
Dims inserted(Dims dims, int64_t position, int64_t value);
Dims join(Dims first, const Dims& second);
Dims inverse_permutation(const Dims& permutation);
Dims row_major_strides(const Dims& dims);
// NumPy's broadcasting; fails where the shapes do not agree.
Dims broadcast_dims(const Dims& a, const Dims& b);
// "[2, 3]"
std::string to_string(const Dims& dims);

// The type of a dense row-major array.
struct Type {
  DType dtype = f32;
  Dims dims;

  int64_t numel() const { return product(dims); }
  int64_t bytes() const { return numel() * item_size(dtype); }
  bool operator==(const Type&) const = default;
};

std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, const Type& type);

}  // namespace systole
