#pragma once

#include <variant>

#include "lowering/core/context.h"

// Turns a C++ function into the lowering of an ATen op. See docs/adding-an-op.md.
namespace systole::lowering {

using Argument = std::variant<std::monostate, Tensor, Tensors, int64_t, double, Dims,
                              std::vector<double>, std::string, DType>;

// An argument that the lowering has no use for. It stays out of the cache key.
struct Unused {};

// What a parameter puts into the cache key: its value, its type, or nothing.
enum class Role : uint8_t { fixed, operand, unused };

namespace detail {

template <class T>
const T& alternative(const Argument& argument) {
  const T* value = std::get_if<T>(&argument);
  if (value == nullptr) fail_with("an argument is of a kind that the lowering does not take");
  return *value;
}

template <class T>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<std::optional<T>> = true;

template <class T>
constexpr Role role_of() {
  static_assert(!std::is_same_v<T, Value>, "take a Tensor: a Value forgets that it was a number");
  if (std::is_same_v<T, Unused>) return Role::unused;
  return std::is_base_of_v<Tensor, T> || std::is_same_v<T, Tensors> ? Role::operand : Role::fixed;
}

int64_t rank_of_first(std::span<const Argument> arguments);

template <class T>
T unpack(std::span<const Argument> arguments, size_t position) {
  const Argument& argument = arguments[position];
  const bool none = std::holds_alternative<std::monostate>(argument);
  if constexpr (std::is_same_v<T, Unused>) {
    return {};
  } else if constexpr (is_optional<T>) {
    return none ? T() : T(unpack<typename T::value_type>(arguments, position));
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return none ? Tensor() : alternative<Tensor>(argument);
  } else if constexpr (std::is_same_v<T, Coefficient>) {
    Coefficient coefficient{unpack<Tensor>(arguments, position)};
    coefficient.folding = Folding::if_round;
    return coefficient;
  } else if constexpr (std::is_same_v<T, Dim>) {
    return {wrap_dim(alternative<int64_t>(argument), rank_of_first(arguments))};
  } else if constexpr (std::is_same_v<T, bool>) {
    return alternative<int64_t>(argument) != 0;
  } else if constexpr (std::is_same_v<T, double>) {
    const auto* integer = std::get_if<int64_t>(&argument);
    return integer != nullptr ? static_cast<double>(*integer) : alternative<double>(argument);
  } else {
    return alternative<T>(argument);
  }
}

inline Tensors as_results(const Value& result) { return {Tensor(result)}; }
inline Tensors as_results(const Tensor& result) { return {result}; }
inline Tensors as_results(const Values& results) { return {results.begin(), results.end()}; }
inline Tensors as_results(Tensors results) { return results; }

template <class Result, class... Parameters>
Tensors invoke(void (*function)(), std::span<const Argument> arguments) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return as_results(reinterpret_cast<Result (*)(Parameters...)>(function)(
        unpack<std::decay_t<Parameters>>(arguments, I)...));
  }(std::index_sequence_for<Parameters...>());
}

}  // namespace detail

struct Lowering {
  // `name` is an ATen overload ("add.Tensor"), or the schema of an op of our own
  // ("systole::name(...) -> ..."). The function takes the schema's arguments in order, less any
  // generator, device, layout, pin_memory and memory_format.
  template <class Result, class... Parameters>
  Lowering(const char* name, Result (*function)(Parameters...))
      : name(name),
        function(reinterpret_cast<void (*)()>(function)),
        invoke(detail::invoke<Result, Parameters...>) {
    static constexpr std::array<Role, sizeof...(Parameters)> kRoles{
        detail::role_of<std::decay_t<Parameters>>()...};
    roles = kRoles;
  }
  template <class Lambda>
  Lowering(const char* name, Lambda lambda) : Lowering(name, +lambda) {}

  Tensors operator()(std::span<const Argument> arguments) const {
    return invoke(function, arguments);
  }

  const char* name;
  void (*function)();
  Tensors (*invoke)(void (*)(), std::span<const Argument>);
  std::span<const Role> roles;
  bool pointwise = false;
};

// A table of ops. Each entry also serves the op's in-place and `out=` forms.
struct Lowerings {
  Lowerings(std::initializer_list<Lowering> entries);
};

// A table of elementwise ops: results follow their operands' memory order, and cast into `out`.
struct PointwiseLowerings {
  PointwiseLowerings(std::initializer_list<Lowering> entries);
};

const std::vector<Lowering>& all_lowerings();

}  // namespace systole::lowering
