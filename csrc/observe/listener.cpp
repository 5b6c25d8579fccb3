#include "observe/listener.h"

#include "base/invariant.h"

namespace systole::observe {

Miss::Miss(const Tape& tape, Cut cut, ProgramId program, bool number_changed)
    : program(program),
      cut(cut),
      number_changed(number_changed),
      options(tape.settings().compile->id) {
  for (const Node& node : tape.nodes()) {
    ops.push_back(node.op->name);
    bounded = bounded || node.fragment->sizing == hlo::Sizing::bounded;
    if (node.fragment->sizing == hlo::Sizing::refused) unbounded.push_back(node.op->name);
    digests.push_back(node.fragment->digest[0] + static_cast<int64_t>(node.precision));
  }
  for (const Type* type : tape.input_types()) input_types.push_back(concat(*type));
  for (const Tape::Output& output : tape.outputs()) results.push_back(output.slot);
}

void add_listener(Listener& listener) {
  for (std::atomic<Listener*>& slot : listeners) {
    Listener* present = nullptr;
    if (slot.compare_exchange_strong(present, &listener) || present == &listener) return;
  }
  broken("there are too many listeners");
}

}  // namespace systole::observe
