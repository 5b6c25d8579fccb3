#include "aten/device/pending_writes.h"

#include <mutex>

namespace systole::aten {
namespace {

struct Entry {
  int device;
  std::shared_ptr<PendingWrite> write;
};

std::mutex mutex;
auto& entries = *new std::vector<Entry>;

}  // namespace

void add_pending_write(int device, std::shared_ptr<PendingWrite> write) {
  const std::lock_guard lock(mutex);
  entries.push_back({device, std::move(write)});
}

void remove_pending_write(const PendingWrite& write) {
  const std::lock_guard lock(mutex);
  std::erase_if(entries, [&](const Entry& entry) { return entry.write.get() == &write; });
}

PendingWrites pending_writes(std::optional<int> device) {
  const std::lock_guard lock(mutex);
  PendingWrites writes;
  for (const Entry& entry : entries) {
    if (!device || entry.device == device) writes.push_back(entry.write);
  }
  return writes;
}

}  // namespace systole::aten
