#pragma once

#include <compare>
#include <cstdint>
#include <ostream>

namespace systole {

// An id that is given out in order, from 1; 0 stands for none. Each `Tag` makes a type of its own.
template <class Tag>
struct Serial {
  explicit operator bool() const { return value != 0; }
  Serial& operator++() {
    ++value;
    return *this;
  }
  auto operator<=>(const Serial&) const = default;
  friend std::ostream& operator<<(std::ostream& out, Serial id) { return out << id.value; }

  int64_t value = 0;
};

}  // namespace systole
