#include "hlo/hint.h"

namespace systole::hlo {
namespace {

// By Hint. It grows only while the library loads, so it needs no lock.
std::vector<std::string_view>& names() {
  static auto& all = *new std::vector<std::string_view>{"none"};
  return all;
}

}  // namespace

Hint define_hint(std::string_view name) {
  names().push_back(name);
  return static_cast<Hint>(names().size() - 1);
}

std::string_view name_of(Hint hint) { return names()[static_cast<size_t>(hint)]; }

}  // namespace systole::hlo
