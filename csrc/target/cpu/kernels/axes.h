#pragma once

#include <span>

#include "base/type.h"
#include "pjrt/ffi.h"

// How a kernel is told where elements lie. Offsets and strides count elements.
namespace systole::target::cpu {

struct Axis {
  int64_t size, stride;
};
// One index that counts through several axes, of which the last is the fastest.
using Axes = std::vector<Axis>;

int64_t size_of(const Axes& axes);
int64_t offset_at(std::span<const Axis> axes, int64_t index);
// Writes those of `count` indices from `first` on, and returns `offsets`.
const int64_t* list_offsets(const Axes& axes, int64_t first, int64_t count, int64_t* offsets);
// The same offsets from the fewest axes.
Axes merged(const Axes& axes);
bool is_adjacent(const Axes& merged);

// A kernel's arguments travel in the program as a list of numbers.
void append(const Axes& axes, Dims& numbers);

class NumberReader {
 public:
  explicit NumberReader(std::span<const int64_t> numbers) : rest_(numbers) {}

  bool is_at_end() const { return rest_.empty(); }
  int64_t number();
  Axes axes();

 private:
  std::span<const int64_t> rest_;
};

// Gives the workers runs of [0, count), each of which is worth waking a thread.
void share_out(const pjrt::ffi::Workers& workers, int64_t count, int64_t elements_each,
               const std::function<void(int64_t first, int64_t end)>& run);

}  // namespace systole::target::cpu
