#pragma once

#include <functional>
#include <span>

#include "pjrt/plugin.h"

// XLA's foreign function interface, through which a program on the CPU plugin calls our code.
namespace systole::pjrt::ffi {

struct Workers {
  using Task = std::function<void(int64_t)>;

  int64_t threads;
  // Runs `task(i)` for each i in [0, count) on those threads, and waits for them all.
  std::function<void(int64_t count, const Task& task)> run;
};

// One run of a custom call. Its arrays are dense and row-major.
struct Call {
  std::span<void* const> operands, results;
  // The instruction's one attribute.
  std::span<const int64_t> numbers;
  Workers workers;
};

// What it throws fails the launch.
using Handler = void (*)(const Call&);

// Sends the custom calls to `target` to the handler. A process has only one.
void set_handler(const Plugin& plugin, std::string_view target, Handler handler);

}  // namespace systole::pjrt::ffi
