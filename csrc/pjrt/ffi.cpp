#include "pjrt/ffi.h"

#include <atomic>
#include <thread>
#include <vector>

namespace systole::pjrt::ffi {
namespace {

// The plugin's wheel has no header for these. They are the layouts of version 0.2, up to the last
// field that is used here.
namespace abi {

constexpr int kMajor = 0, kMinor = 2, kMetadataExtension = 1, kInternalError = 13;

struct Extension {
  size_t size;
  int type;
  Extension* next;
};
struct Header {
  size_t size;
  Extension* extensions = nullptr;
};
struct Version {
  Header header;
  int major, minor;
};
struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};
struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};
struct Buffer {
  Header header;
  int dtype;
  void* data;
};
struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  Buffer** buffers;
};
struct Array {
  int dtype;
  size_t count;
  const int64_t* data;
};
struct Attributes {
  Header header;
  int64_t count;
  const int* kinds;
  void** names;
  Array** values;
};
struct NewError {
  Header header;
  const char* message;
  int code;
};
struct Schedule {
  Header header;
  void* context;
  void (*task)(void*);
  void* argument;
};
struct CountThreads {
  Header header;
  void* context;
  int64_t* count;
};
struct Api {
  Header header;
  Version version;
  const void* internal;
  void* (*new_error)(NewError*);
  std::array<void*, 10> unused;
  void* (*schedule)(Schedule*);
  void* (*count_threads)(CountThreads*);
};
struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};
struct Registration {
  size_t size;
  const char* target;
  size_t target_size;
  void* (*handler)(CallFrame*);
  const char* platform;
  size_t platform_size;
  uint32_t traits;
};
struct PjrtExtension {
  PJRT_Extension_Base base;
  std::array<void*, 2> unused;
  PJRT_Error* (*register_handler)(Registration*);
};

}  // namespace abi

std::atomic<Handler> the_handler;

// The tasks of one `Workers::run`. A helper may get its turn only after that has returned.
class Batch {
 public:
  Batch(int64_t count, const Workers::Task& task) : count_(count), task_(task) {}

  void work() {
    for (int64_t i = next_++; i < count_; i = next_++) {
      try {
        task_(i);
      } catch (...) {
        if (!has_failed_.exchange(true)) failure_ = std::current_exception();
      }
      ++done_;
    }
  }

  // Only tasks that are running are waited for, so it is no matter if all helpers are busy.
  void finish() {
    work();
    while (done_ < count_) std::this_thread::yield();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  int64_t count_;
  const Workers::Task& task_;
  std::atomic<int64_t> next_ = 0, done_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

// XLA's own pool, so that no other threads compete with it.
Workers workers_of(const abi::CallFrame& frame) {
  int64_t threads = 1;
  abi::CountThreads question{{sizeof question}, frame.context, &threads};
  require(frame.api->count_threads(&question) == nullptr, "the plugin has no pool of threads");
  const auto run = [&frame, threads](int64_t count, const Workers::Task& task) {
    if (count == 1) return task(0);
    using Share = std::shared_ptr<Batch>;
    const Share batch = std::make_shared<Batch>(count, task);
    const auto help = [](void* share) {
      std::unique_ptr<Share>(static_cast<Share*>(share))->get()->work();
    };
    for (int64_t helper = 1; helper < std::min(threads, count); ++helper) {
      abi::Schedule order{{sizeof order}, frame.context, help, new Share(batch)};
      frame.api->schedule(&order);
    }
    batch->finish();
  };
  return {threads, run};
}

std::vector<void*> addresses(const abi::Buffers& all) {
  std::vector<void*> data(all.count);
  std::ranges::transform(std::span(all.buffers, all.count), data.begin(), &abi::Buffer::data);
  return data;
}

void* on_call(abi::CallFrame* frame) {
  if (abi::Extension* asked = frame->header.extensions;
      asked != nullptr && asked->type == abi::kMetadataExtension) {
    abi::Metadata& metadata = *reinterpret_cast<abi::MetadataExtension*>(asked)->metadata;
    metadata.version = {{sizeof(abi::Version)}, abi::kMajor, abi::kMinor};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    const abi::Array& numbers = *frame->attributes.values[0];
    the_handler.load()({addresses(frame->operands),
                        addresses(frame->results),
                        {numbers.data, numbers.count},
                        workers_of(*frame)});
    return nullptr;
  } catch (const std::exception& error) {
    const bool is_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    abi::NewError report{
        {sizeof report}, is_memory ? "Out of memory" : error.what(), abi::kInternalError};
    return frame->api->new_error(&report);
  }
}

}  // namespace

void set_handler(const Plugin& plugin, std::string_view target, Handler handler) {
  const auto* extension =
      reinterpret_cast<const abi::PjrtExtension*>(plugin.extension(PJRT_Extension_Type_FFI));
  require(extension != nullptr && extension->base.struct_size >= sizeof(abi::PjrtExtension),
          "the plugin takes no foreign functions");
  the_handler = handler;
  const std::string name(target), platform = "Host";
  WithSlack<abi::Registration> registration{{offsetof(abi::Registration, traits) + sizeof(uint32_t),
                                             name.data(), name.size(), on_call, platform.data(),
                                             platform.size(), 0}};
  plugin.check(extension->register_handler(&registration.fields));
}

}  // namespace systole::pjrt::ffi
