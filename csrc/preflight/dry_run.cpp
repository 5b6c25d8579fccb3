#include "preflight/dry_run.h"

#include <bit>
#include <cstring>

#include "preflight/notes.h"

namespace systole::preflight {
namespace {

// With shapes only, a larger upload is left out. Small ones often steer the script, and are kept.
constexpr int64_t kMostBytesKept = 4096;

// The first bytes of the number 1. A float8 gets 0.
uint64_t bits_of_one(DType dtype) {
  switch (real_type(dtype)) {
    case f16:
      return 0x3c00;
    case bf16:
      return 0x3f80;
    case f32:
      return std::bit_cast<uint32_t>(1.0F);
    case f64:
      return std::bit_cast<uint64_t>(1.0);
    default:
      return is_float8(dtype) ? 0 : 1;
  }
}

class DryExecutor final : public execute::Executor {
 public:
  DryExecutor(const Executor& usual, const DryRun& dry_run) : Executor(usual), dry_run_(dry_run) {}

  std::string kind(PJRT_Device* /*device*/) const override { return dry_run_.kind; }
  int64_t capacity(PJRT_Device* /*device*/) const override { return dry_run_.capacity; }
  bool runs_ahead() const override { return false; }
  bool computes() const override { return !dry_run_.shapes_only; }
  bool keeps_upload(const Type& type) const override {
    return computes() || type.bytes() <= kMostBytesKept;
  }
  // They are the absent chip's, whose compiler will check them.
  void check_options(const pjrt::Options& /*options*/) const override {}

  void compile(compile::Order order) override {
    order.only_prints = !computes();
    order.local_options = &dry_run_.local_options;
    Executor::compile(std::move(order));
  }

  pjrt::Event launch(const compile::Program& program, const Tape& tape, PJRT_Device* device,
                     std::span<PJRT_Buffer* const> arguments, std::span<PJRT_Buffer*> results,
                     const Dims& kept) const override {
    if (computes()) return Executor::launch(program, tape, device, arguments, results, kept);
    for (PJRT_Buffer*& result : results.first(tape.outputs().size()))
      result = token(device).release();
    return token(device).ready_event();
  }

  pjrt::Upload upload(PJRT_Device* device, const Type& type, const void* data,
                      std::shared_ptr<const void> lender) const override {
    return keeps_upload(type) ? Executor::upload(device, type, data, std::move(lender))
                              : client.upload(device, {u8, {}}, "");
  }

  bool answer_read(const Array& array, void* destination) override {
    const Type& type = *array.type;
    const bool ones = dry_run_.on_read(maker_of(array), concat(type));
    if (has_elements(array)) return false;
    if (type.bytes() >= kLargeBytes) return true;
    const std::array<uint64_t, 2> element{ones ? bits_of_one(type.dtype) : 0};
    for (int64_t at = 0; at < type.bytes(); at += item_size(type.dtype))
      std::memcpy(static_cast<char*>(destination) + at, element.data(), item_size(type.dtype));
    return true;
  }

 private:
  // One byte, which stands for an array that has been made.
  pjrt::Buffer token(PJRT_Device* device) const {
    return std::move(*client.upload(device, {u8, {}}, "").buffer);
  }

  const DryRun& dry_run_;
};

}  // namespace

void begin(DryRun dry_run) {
  const DryRun& lasting = *new DryRun(std::move(dry_run));
  take_notes(lasting);
  execute::Runtime::replace_executor([&lasting](const execute::Executor& usual) {
    return std::make_unique<DryExecutor>(usual, lasting);
  });
}

}  // namespace systole::preflight
