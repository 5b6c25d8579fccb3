#include "aten/device/generator.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include <cstring>
#include <deque>
#include <mutex>

namespace systole::aten {
namespace {

// Version 1 of the stored state, which is known by its length: 16 little-endian bytes.
struct State {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t offset = 0;
};

// As on CUDA, whose offsets DTensor computes with.
constexpr uint64_t kOffsetStep = 4;

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::DeviceIndex index, State state)
      : GeneratorImpl({kTpu, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_(state) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4");
    state_.offset = offset;
  }
  uint64_t get_offset() const override { return state_.offset; }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State),
                "RNG state is wrong size: a tpu generator's has 16 bytes, not ", bytes.numel());
    State state;
    std::memcpy(&state, bytes.data(), sizeof state);
    set_offset(state.offset);
    state_.seed = state.seed;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

 private:
  Generator* clone_impl() const override { return new Generator(device_.index(), state_); }

  State state_;
};

// The number of devices can grow until the plugin is opened, as when a process becomes a rank.
class DefaultGenerators {
 public:
  const at::Generator& at(c10::DeviceIndex index) {
    const std::lock_guard lock(mutex_);
    if (index >= std::ssize(generators_))
      grow(std::max(execute::Runtime::device_count(), index + 1));
    return generators_[index];
  }

 private:
  void grow(int count) {
    // `torch.manual_seed` is meant for all devices, those that appear later too.
    const bool is_seeded = !generators_.empty() && generators_[0].current_seed() != first_seed_;
    while (std::ssize(generators_) < count) {
      at::Generator& generator = generators_.emplace_back(at::make_generator<Generator>(
          static_cast<c10::DeviceIndex>(generators_.size()), State()));
      if (is_seeded) {
        generator.set_current_seed(generators_[0].current_seed());
      } else {
        generator.seed();
      }
    }
    if (!is_seeded) first_seed_ = generators_[0].current_seed();
  }

  std::mutex mutex_;
  std::deque<at::Generator> generators_;
  uint64_t first_seed_ = 0;
};

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto& generators = *new DefaultGenerators;
  return generators.at(resolve(index));
}

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(resolve(index), State());
}

uint64_t next_random_key(const std::optional<at::Generator>& generator,
                         const execute::Device& device) {
  if (trace::context.capture != nullptr) return 0;
  at::Generator source = generator && generator->defined()
                             ? *generator
                             : default_generator(torch_device(device).index());
  TORCH_CHECK(source.device().type() == kTpu,
              "Expected a 'tpu' device type for generator but found '", source.device().type(),
              "'");
  const std::lock_guard lock(source.mutex());
  const uint64_t offset = source.get_offset();
  source.set_offset(offset + kOffsetStep);
  at::Philox4_32 philox(source.current_seed(), 0, offset / kOffsetStep);
  const uint64_t low = philox();
  return uint64_t{philox()} << 32 | low;
}

}  // namespace systole::aten
