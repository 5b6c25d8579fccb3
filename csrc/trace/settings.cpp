#include "trace/settings.h"

#include <atomic>
#include <deque>
#include <mutex>

#include "target/target.h"
#include "trace/context.h"

namespace systole::trace {
namespace {

struct Published {
  std::mutex mutex;
  Settings for_all;
  std::map<ThreadId, Settings> by_thread;
  std::deque<CompileSettings> compile_settings;
};
// Never destroyed: other threads may still record while the process exits.
Published& published = *new Published;
std::atomic<int64_t> published_version = 0;

CompileSettings& intern(const target::Target& lowered_for, const pjrt::Options& options) {
  std::deque<CompileSettings>& known = published.compile_settings;
  for (CompileSettings& old : known) {
    if (&old.lowered_for == &lowered_for && old.options == options) return old;
  }
  CompileSettings& added = known.emplace_back(std::ssize(known), lowered_for, options);
  // The user's own choice of an option stands.
  pjrt::Options with_more = options;
  with_more.insert(lowered_for.single_op_options.begin(), lowered_for.single_op_options.end());
  added.for_single_ops = &intern(lowered_for, with_more);
  return added;
}

}  // namespace

const CompileSettings* CompileSettings::of(const target::Target& lowered_for,
                                           const pjrt::Options& options) {
  const std::lock_guard lock(published.mutex);
  return &intern(lowered_for, options);
}

void publish_settings(const Settings& for_all, std::map<ThreadId, Settings> by_thread) {
  const std::lock_guard lock(published.mutex);
  published.for_all = for_all;
  published.by_thread = std::move(by_thread);
  ++published_version;
}

const Settings& load_settings(ThreadId thread) {
  if (context.settings_version != published_version.load(std::memory_order_relaxed) ||
      context.settings_thread != thread) {
    const std::lock_guard lock(published.mutex);
    const auto own = published.by_thread.find(thread);
    context.settings = own != published.by_thread.end() ? own->second : published.for_all;
    context.settings_version = published_version;
    context.settings_thread = thread;
  }
  return context.settings;
}

}  // namespace systole::trace
