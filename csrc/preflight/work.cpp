#include "preflight/work.h"

#include "hlo/collectives.h"
#include "hlo/library.h"
#include "preflight/notes.h"
#include "trace/relay.h"

namespace systole::preflight {
namespace {

// The node's fragment without what only its unneeded results use. Marks the operands that the rest
// needs.
hlo::FragmentPtr needed_part(const Tape& tape, const Node& node, std::vector<bool>& needed) {
  const auto part = std::make_shared<hlo::Fragment>(*node.fragment);
  hlo::Block& body = part->function.body;
  // The results of its checks follow these, and are always needed.
  for (int64_t i = std::ssize(part->results) - 1; i >= 0; --i) {
    if (!needed[node.first_result + i]) body.results.erase(body.results.begin() + i);
  }
  const std::vector<bool> used = hlo::prune(part->function);
  const std::span<const Slot> operands = tape.operands(node);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i] >= 0 && used[body.parameters[i]]) needed[operands[i]] = true;
  }
  return part;
}

bool multiplies_bytes(const hlo::Function& function) {
  bool found = false;
  for_each_instruction(function.body, [&](const hlo::Instruction& instruction) {
    found = found || (precision_of(instruction) != nullptr &&
                      item_size(function.types[instruction.operands[1]].dtype) == 1);
  });
  return found;
}

Work work_of(const Tape& tape) {
  std::vector<bool> needed(tape.slot_count());
  for (const Tape::Output& output : tape.outputs()) needed[output.slot] = true;
  Work work;
  for (size_t i = tape.nodes().size(); i-- > 0;) {
    const Node& node = tape.nodes()[i];
    Notes::OpCall call{};
    call.fragment = needed_part(tape, node, needed);
    call.precision = node.precision;
    // Some generations multiply 8-bit numbers twice as fast as bfloat16.
    const double speed = multiplies_bytes(call.fragment->function) ? 2 : 1;
    for (const auto& [is_dot, rows, depth, columns, flops, passes] : products_of(call)) {
      work.flops += flops;
      work.as_bf16 += flops * passes / speed;
    }
    work.collective_bytes += hlo::received_bytes(call.fragment->function);
    if (is_collective(node)) work.collective_bytes -= sizeof(FailureCode);
    work.calls_jax = work.calls_jax || !hlo::library::callees(call.fragment->function).empty();
  }
  return work;
}

struct WorkCounter final : observe::Listener {
  void launched(const observe::Launched& event) override {
    const std::lock_guard lock(mutex);
    if (!by_program.contains(event.program)) by_program[event.program] = work_of(event.tape);
  }

  std::mutex mutex;
  std::map<ProgramId, Work> by_program;
};

WorkCounter* counter = nullptr;

}  // namespace

void count_work() { add_listener(*(counter = new WorkCounter)); }

std::map<ProgramId, Work> work_by_program() {
  const std::lock_guard lock(counter->mutex);
  return counter->by_program;
}

}  // namespace systole::preflight
