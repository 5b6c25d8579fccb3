#pragma once

#include "target/cpu/kernels/axes.h"

namespace systole::target::cpu {

// A transpose and a padding with zeros, in one pass.
struct Copy {
  // Runs of zeros in the result.
  struct Gap {
    int64_t offset, length;
    Axis repeats;
  };

  int64_t item_size, from_offset, to_offset;
  // With the same sizes. The last stride of `to` is 1.
  Axes from, to;
  std::vector<Gap> gaps;

  Dims numbers() const;
};

void copy_strided(const pjrt::ffi::Call& call, NumberReader in);

enum class RowUpdate : uint8_t { replace, add_f32, add_bf16 };

// The operands are a table, which is the result's buffer, i32 indices of its rows, and a row for
// each. The numbers: a RowUpdate; the table's rows; the indices; the bytes in a row.
void scatter_rows(const pjrt::ffi::Call& call, NumberReader in);

}  // namespace systole::target::cpu
