// Turns the host's numbers into the words that a fragment's scalars travel as.
#include <ATen/Dispatch_v2.h>

#include <cstring>

#include "aten/device/generator.h"
#include "aten/dispatch/plan.h"

namespace systole::aten {
namespace {

using Words = c10::SmallVector<int32_t, 16>;

template <class T>
void push(Words& words, T value) {
  words.resize(words.size() + sizeof value / 4);
  std::memcpy(words.end() - sizeof value / 4, &value, sizeof value);
}

// Scalar::to raises where the type cannot hold the number.
void check_range(const c10::Scalar& number, DType dtype) {
  AT_DISPATCH_V2(torch_dtype(dtype), "check_range", AT_WRAP([&] { number.to<scalar_t>(); }),
                 AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_FLOAT8_TYPES),
                 AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kBool, at::kHalf, at::kBFloat16);
}

void push(Words& words, const c10::Scalar& number, DType dtype) {
  const c10::complex<double> value =
      number.isComplex() ? number.toComplexDouble() : number.toDouble();
  if (dtype == pred) return push<int32_t>(words, value.real() != 0 || value.imag() != 0 ? 1 : 0);
  if (is_integer(dtype)) {
    const int64_t integer = number.type() == at::kUInt64 ? static_cast<int64_t>(number.toUInt64())
                            : number.isIntegral(true)    ? number.toLong()
                                                         : c10::convert<int64_t>(value.real());
    return item_size(dtype) == 8 ? push(words, integer)
                                 : push(words, static_cast<int32_t>(integer));
  }
  const auto push_part = [&](double part) {
    real_type(dtype) == f64 ? push(words, part) : push(words, static_cast<float>(part));
  };
  push_part(value.real());
  if (is_complex(dtype)) push_part(value.imag());
}

double evaluate(const lowering::HostFunction& function, const std::vector<int>& sources,
                const Call& call) {
  c10::SmallVector<double, 4> numbers;
  for (int source : sources) numbers.push_back(host_number(*call.operands[source]).toDouble());
  return function(numbers);
}

}  // namespace

Words bind_scalars(const Plan& plan, const Call& call) {
  for (const lowering::Guard& guard : plan.guards) {
    TORCH_CHECK(evaluate(guard.holds, guard.sources, call) != 0, guard.message);
  }
  uint64_t random_key = 0;
  if (plan.is_random) {
    const std::optional<size_t> position = call.signature.generator_position;
    random_key = next_random_key(
        position ? call.arguments[*position].toOptional<at::Generator>() : std::nullopt,
        *call.device);
  }
  Words words;
  for (const lowering::HostScalar& scalar : plan.scalars) {
    const int source = scalar.sources[0];
    if (source < 0) {
      words.push_back(static_cast<int32_t>(
          source == lowering::HostScalar::kRandomLow ? random_key : random_key >> 32));
    } else if (scalar.function) {
      push(words, evaluate(scalar.function, scalar.sources, call), scalar.dtype);
    } else {
      const c10::Scalar number = host_number(*call.operands[source]);
      if (scalar.checked) check_range(number, scalar.dtype);
      push(words, number, scalar.dtype);
    }
  }
  return words;
}

}  // namespace systole::aten
