#include "hlo/library.h"

#include <map>
#include <mutex>

#include "hlo/attributes.h"

namespace systole::hlo::library {
namespace {

struct Entry {
  Definition definition;
  std::mutex stand_in_mutex;
  std::string stand_in;
};

std::mutex mutex;
auto& entries = *new std::map<std::string, Entry>;

Entry& entry_of(const std::string& symbol) {
  const std::lock_guard lock(mutex);
  return entries.at(symbol);
}

std::string with_definitions(std::string text, const std::set<std::string>& symbols) {
  for (const std::string& symbol : symbols) text += entry_of(symbol).definition.text;
  return text;
}

}  // namespace

Values call(Definition definition, const Values& operands, std::vector<Type> results) {
  attr::Call attributes{definition.symbol};
  {
    const std::lock_guard lock(mutex);
    const auto [entry, is_new] = entries.try_emplace(definition.symbol);
    if (is_new) entry->second.definition = std::move(definition);
  }
  return emit_many(Opcode::call, operands, std::move(results), std::move(attributes));
}

std::set<std::string> callees(const Function& function) {
  std::set<std::string> symbols;
  for_each_instruction(function.body, [&](const Instruction& instruction) {
    if (instruction.opcode == Opcode::call)
      symbols.insert(attributes_of<attr::Call>(instruction).callee);
  });
  return symbols;
}

std::string ModuleText::plain() const { return with_definitions(main, callees); }

std::string ModuleText::located() const {
  return with_definitions(with_locations(main, locations), callees);
}

std::string ModuleText::with_stand_ins() const {
  std::string text = with_locations(main, locations);
  for (const std::string& symbol : callees) {
    Entry& entry = entry_of(symbol);
    const Definition& definition = entry.definition;
    const std::lock_guard lock(entry.stand_in_mutex);
    if (definition.make_stand_in && entry.stand_in.empty())
      entry.stand_in = definition.make_stand_in();
    text += definition.make_stand_in ? entry.stand_in : definition.text;
  }
  return text;
}

}  // namespace systole::hlo::library
