#include "base/type.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace systole {

int64_t product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}

Dims range(int64_t end) { return range(0, end); }

Dims range(int64_t begin, int64_t end) {
  Dims result(std::max<int64_t>(end - begin, 0));
  std::iota(result.begin(), result.end(), begin);
  return result;
}

bool contains(const Dims& dims, int64_t value) {
  return std::find(dims.begin(), dims.end(), value) != dims.end();
}

Dims pick(const Dims& dims, const Dims& positions) {
  Dims result;
  for (int64_t position : positions) result.push_back(dims.at(position));
  return result;
}

Dims drop(const Dims& dims, const Dims& positions) {
  Dims result;
  for (int64_t i = 0; i < std::ssize(dims); ++i) {
    if (!contains(positions, i)) result.push_back(dims[i]);
  }
  return result;
}

Dims with(Dims dims, int64_t position, int64_t value) {
  dims.at(position) = value;
  return dims;
}

Dims inserted(Dims dims, int64_t position, int64_t value) {
  require(position >= 0 && position <= std::ssize(dims), "no dimension ", position);
  dims.insert(dims.begin() + position, value);
  return dims;
}

Dims join(Dims first, const Dims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Dims inverse_permutation(const Dims& permutation) {
  Dims inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse.at(permutation[i]) = i;
  return inverse;
}

Dims row_major_strides(const Dims& dims) {
  Dims strides(dims.size(), 1);
  for (int64_t i = std::ssize(dims) - 1; i > 0; --i) {
    strides[i - 1] = strides[i] * std::max<int64_t>(dims[i], 1);
  }
  return strides;
}

Dims broadcast_dims(const Dims& a, const Dims& b) {
  const Dims& shorter = a.size() < b.size() ? a : b;
  Dims result = a.size() < b.size() ? b : a;
  const size_t shift = result.size() - shorter.size();
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& size = result[i + shift];
    if (size == 1) size = shorter[i];
    if (shorter[i] != 1 && shorter[i] != size) {
      fail("shapes ", to_string(a), " and ", to_string(b), " do not broadcast");
    }
  }
  return result;
}

std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (size_t i = 0; i < dims.size(); ++i) text += (i > 0 ? ", " : "") + std::to_string(dims[i]);
  return text + "]";
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << info(dtype).mlir_name; }

std::ostream& operator<<(std::ostream& out, const Type& type) {
  return out << type.dtype << to_string(type.dims);
}

}  // namespace systole
