#pragma once

#include <memory>
#include <span>

#include "hlo/builder.h"
#include "hlo/skeleton.h"

namespace systole::hlo {

// Whether a program may hold a host scalar as a constant. One that it holds becomes an operand
// for good once it is seen to change.
enum class Folding : uint8_t { never, if_round, always };

// A number that the host supplies with each call, as 32-bit words.
struct ScalarSlot {
  DType dtype;
  Folding folding;
};

constexpr int word_count(DType dtype) { return (item_size(dtype) + 3) / 4; }
// Reads a scalar out of a vector of i32 words.
Value decode_scalar(const Value& words, int64_t position, DType dtype);
// The same number as a constant, and whether it is one that XLA can simplify (1, 0.5, ...).
Value constant_scalar(std::span<const int32_t> words, DType dtype);
bool is_round(std::span<const int32_t> words, DType dtype);

// A test that runs on the device. Its result is kPassed, or a number for the "{}" in `message`.
struct Check {
  ErrorKind kind;
  std::string message;
};
inline constexpr int64_t kPassed = INT64_MIN;

using TypePtr = std::shared_ptr<const Type>;

// Whether a fragment's sizes vary, and if so, whether it works within bounds or could not.
enum class Sizing : uint8_t { exact, bounded, refused };

// One op's share of a program. The function takes arrays and then scalars, and returns arrays and
// then the results of its checks.
struct Fragment {
  Function function;
  size_t array_count = 0;
  std::vector<ScalarSlot> scalars;
  std::vector<TypePtr> results;
  std::vector<Check> checks;
  size_t word_count = 0;
  // Whether it has a dot or a convolution whose precision matters.
  bool has_matmul = false;
  // Equal for fragments that compute the same thing.
  std::array<int64_t, 2> digest{};
  // Null if it has been padded.
  std::shared_ptr<const Skeleton> skeleton;
  Sizing sizing = Sizing::exact;

  // The digest leaves out what the checks say.
  int64_t checks_hash() const;
  // An estimate of the host memory that it holds.
  int64_t host_bytes() const;
};

// Sets `digest` and `has_matmul`, once the rest is final.
void summarize(Fragment& fragment);

using FragmentPtr = std::shared_ptr<const Fragment>;

class FragmentBuilder {
 public:
  struct Built {
    FragmentPtr fragment;
    // The parameters that the results need, numbered by kind in the order they were made.
    std::vector<int> arrays, scalars;
  };

  Value array(Type type);
  Value scalar(DType dtype, Folding folding = Folding::never);
  // Fails where `failed` has a true element, and reports `detail` (an integer) at one of them.
  void check(const Value& failed, const Value& detail, Check check);
  Built finish(Values results);

 private:
  Builder builder_;
  Values arrays_, scalars_, statuses_;
  std::vector<Folding> foldings_;
  std::vector<Check> checks_;
};

}  // namespace systole::hlo
