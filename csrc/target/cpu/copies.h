#pragma once

#include "target/cpu/strided.h"

// `transpose` and `pad`, as calls of the kernel that copies.
namespace systole::target::cpu {

// Whether it is a large transpose, which XLA would read one element at a time.
bool is_worth_copying(const Strided& view);

// The view's elements in row-major order, with zeros at the edges. They have 2 or 4 bytes.
hlo::Value copy_by_kernel(const Strided& view, Dims low = {}, Dims high = {});

}  // namespace systole::target::cpu
