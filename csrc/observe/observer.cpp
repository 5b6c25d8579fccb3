#include "observe/observer.h"

namespace systole::graph {

Miss::Miss(const Tape& tape, Cut cut, int64_t number, bool number_changed)
    : number(number),
      cut(describe(cut)),
      number_changed(number_changed),
      options(tape.key().back()) {
  for (const Node& node : tape.nodes()) {
    ops.push_back(node.op->name);
    bounded = bounded || node.fragment->sizing == hlo::Sizing::bounded;
    if (node.fragment->sizing == hlo::Sizing::refused) unbounded.push_back(node.op->name);
    digests.push_back(node.fragment->digest[0] + static_cast<int64_t>(node.precision));
  }
  for (const ArrayPtr& input : tape.inputs()) input_types.push_back(concat(input->stored()));
  for (const Tape::Output& output : tape.outputs()) results.push_back(output.slot);
}

Observer& observer() {
  static auto& instance =
      *new Observer{[](const Miss& /*miss*/) { return std::string(); }, [](const char* /*cut*/) {}};
  return instance;
}

}  // namespace systole::graph
