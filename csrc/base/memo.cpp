#include "base/memo.h"

#include <utility>

namespace systole {
namespace {

std::vector<int64_t>& declared_budgets() {
  static std::vector<int64_t> budgets;
  return budgets;
}

}  // namespace

std::shared_ptr<const void> Memo::find(KeyView key) {
  const std::lock_guard lock(mutex_);
  if (const auto found = young_.entries.find(key); found != young_.entries.end())
    return found->second.value;
  const auto found = old_.entries.find(key);
  if (found == old_.entries.end()) return nullptr;
  const Entry entry = found->second;
  add_young(key, entry);
  return entry.value;
}

void Memo::add(KeyView key, std::shared_ptr<const void> value, int64_t value_bytes) {
  const auto key_bytes = static_cast<int64_t>(key.size_bytes());
  const std::lock_guard lock(mutex_);
  add_young(key, {std::move(value), kBytesPerEntry + key_bytes + value_bytes});
}

void Memo::add_young(KeyView key, Entry entry) {
  const int64_t bytes = entry.bytes;
  if (young_.bytes + bytes > budget_ / 2) old_ = std::exchange(young_, {});
  std::vector<int64_t> owned(key.begin(), key.end());
  if (young_.entries.emplace(std::move(owned), std::move(entry)).second) young_.bytes += bytes;
}

void Memo::clear() {
  const std::lock_guard lock(mutex_);
  young_ = old_ = {};
}

Memos::Memos() {
  for (int64_t budget : declared_budgets()) memos_.push_back(std::make_unique<Memo>(budget));
}

size_t Memos::declare(int64_t budget_bytes) {
  declared_budgets().push_back(budget_bytes);
  return declared_budgets().size() - 1;
}

void Memos::clear() {
  for (const std::unique_ptr<Memo>& memo : memos_) memo->clear();
}

}  // namespace systole
