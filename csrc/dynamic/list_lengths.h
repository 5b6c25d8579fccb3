#pragma once

#include <cstdint>
#include <deque>
#include <map>

namespace systole::dynamic {

// Finds the places in a step at which the lists given to `cat` keep changing their length. A place
// is known by how many lists came before it on its tape. So a DenseNet's lists, which grow from
// layer to layer but are the same at each step, do not vary.
class ListLengths {
 public:
  // Returns whether the lists here vary, and this length is too rare for a program of its own.
  bool observe(uint64_t kind, int64_t length);
  void end_tape() { lists_on_tape_ = 0; }

 private:
  // By place and kind, oldest first.
  std::map<std::pair<int64_t, uint64_t>, std::deque<int64_t>> recent_;
  int64_t lists_on_tape_ = 0;
};

}  // namespace systole::dynamic
