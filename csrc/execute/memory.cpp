#include "execute/memory.h"

namespace systole::execute {
namespace {

std::string size_of(int64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

}  // namespace

MemoryLedger::MemoryLedger(const Executor& executor, PJRT_Device* device)
    : executor_(executor),
      device_(device),
      plugin_counts_(executor.client.memory_stats(device).has_value()),
      capacity_(executor.capacity(device)),
      limit_(capacity_) {}

void MemoryLedger::refuse(double bytes) const {
  throw out_of_memory(
      concat("Tried to allocate ", format_bytes(bytes), ". ", figures(allocated())));
}

Error MemoryLedger::lack_of_scratch(int64_t bytes, int64_t tensor_bytes) const {
  return out_of_memory(concat("Tried to allocate ", size_of(bytes), " of scratch for a program. ",
                              figures(tensor_bytes)));
}

Error MemoryLedger::with_figures(const Error& error) const {
  if (error.kind() != ErrorKind::out_of_memory) return error;
  return {error.kind(), concat(error.what(), ' ', figures(allocated()))};
}

std::string MemoryLedger::figures(int64_t tensor_bytes) const {
  const MemoryReport now = report();
  return concat("The device allows ", size_of(limit()), ", of which tensors take ",
                size_of(tensor_bytes), ", programs' code ", size_of(now.code),
                ", and the launches in flight ", size_of(now.scratch), " of scratch and ",
                size_of(now.in_flight), " of results.",
                now.in_use ? concat(" The plugin counts ", size_of(*now.in_use), " in use.") : "");
}

void MemoryLedger::reset_peak() {
  peak_ = allocated();
  peak_reserved_ = 0;
}

void MemoryLedger::raise_peak_reserved(int64_t bytes) const {
  if (bytes > peak_reserved_.load(std::memory_order_relaxed)) peak_reserved_ = bytes;
}

void MemoryLedger::note_launch(int64_t tensor_bytes, int64_t scratch) {
  raise_peak_reserved(tensor_bytes + scratch + executor_.compiler.code_bytes());
}

void MemoryLedger::set_in_flight(int64_t results, int64_t scratch) {
  in_flight_.store(results, std::memory_order_relaxed);
  scratch_.store(scratch, std::memory_order_relaxed);
}

std::optional<pjrt::MemoryStats> MemoryLedger::stats() const {
  const auto stats = plugin_counts_ ? executor_.client.memory_stats(device_) : std::nullopt;
  if (!stats) return std::nullopt;
  raise_peak_reserved(stats->in_use);
  return pjrt::MemoryStats{stats->in_use, std::min(stats->limit, limit())};
}

MemoryReport MemoryLedger::report() const {
  MemoryReport now{allocated(), executor_.compiler.code_bytes(), scratch_, in_flight_};
  if (const std::optional<pjrt::MemoryStats> counted = stats()) now.in_use = counted->in_use;
  raise_peak_reserved(now.reserved());
  return now;
}

}  // namespace systole::execute
