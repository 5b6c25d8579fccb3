#include "trace/open_ended.h"

#include <algorithm>
#include <atomic>

namespace systole::trace {
namespace {

const auto& ops = *new std::array{Op("while_loop"), Op("a compiled graph")};
std::atomic<bool> is_in_use = false;

}  // namespace

const Op& while_loop_op() {
  is_in_use = true;
  return ops[0];
}

const Op& looping_graph_op() {
  is_in_use = true;
  return ops[1];
}

bool may_never_end(const Tape& tape) {
  return is_in_use && std::ranges::any_of(tape.nodes(), [](const Node& node) {
           return node.op == &ops[0] || node.op == &ops[1];
         });
}

bool any_may_never_end() { return is_in_use; }

}  // namespace systole::trace
