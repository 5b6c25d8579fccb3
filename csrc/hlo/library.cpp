#include "hlo/library.h"

#include <map>
#include <mutex>

namespace systole::hlo::library {
namespace {

constexpr std::string_view kCallee = "callee = @", kCall = "{callee = @spliced_";

struct Entry {
  Definition definition;
  std::mutex stand_in_mutex;
  std::string stand_in;
};

std::mutex mutex;
auto& entries = *new std::map<std::string, Entry, std::less<>>;

// By symbol, so that equal programs have equal texts.
std::map<std::string_view, Entry*> called_by(std::string_view text) {
  std::map<std::string_view, Entry*> called;
  const std::lock_guard lock(mutex);
  for (size_t at = text.find(kCall); at != std::string_view::npos; at = text.find(kCall, at)) {
    at += 1 + kCallee.size();
    const auto entry = entries.find(text.substr(at, text.find('}', at) - at));
    if (entry != entries.end()) called.emplace(entry->first, &entry->second);
  }
  return called;
}

}  // namespace

Values call(Definition definition, const Values& operands, std::vector<Type> results) {
  Attributes attributes{concat(kCallee, definition.symbol)};
  {
    const std::lock_guard lock(mutex);
    const auto [entry, is_new] = entries.try_emplace(definition.symbol);
    if (is_new) entry->second.definition = std::move(definition);
  }
  return Builder::current().append("func.call", operands, std::move(results),
                                   std::move(attributes));
}

std::string definitions_for(std::string_view body) {
  std::string text;
  for (const auto& [symbol, entry] : called_by(body)) text += entry->definition.text;
  return text;
}

std::string with_stand_ins(std::string module) {
  for (const auto& [symbol, entry] : called_by(module)) {
    const Definition& definition = entry->definition;
    const size_t at = definition.make_stand_in ? module.find(definition.text) : std::string::npos;
    if (at == std::string::npos) continue;
    const std::lock_guard lock(entry->stand_in_mutex);
    if (entry->stand_in.empty()) entry->stand_in = definition.make_stand_in();
    module.replace(at, definition.text.size(), entry->stand_in);
  }
  return module;
}

}  // namespace systole::hlo::library
