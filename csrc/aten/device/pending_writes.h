#pragma once

#include <memory>
#include <optional>
#include <vector>

namespace systole::aten {

// A write to a device's tensors whose value is still on its way to the host, as that of a
// collective over Gloo. The device knows nothing of it, so each synchronisation asks here.
class PendingWrite {
 public:
  virtual ~PendingWrite() = default;

  // Waits for the value, and writes it.
  virtual void deliver() = 0;
  // Whether the wait is over. If so, the value has been written, or never will be.
  virtual bool finished() = 0;
};
using PendingWrites = std::vector<std::shared_ptr<PendingWrite>>;

void add_pending_write(int device, std::shared_ptr<PendingWrite> write);
void remove_pending_write(const PendingWrite& write);
// Those of one device, or of all. The oldest comes first.
PendingWrites pending_writes(std::optional<int> device = {});

}  // namespace systole::aten
