#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace systole {

enum class DType : uint8_t {
  pred,
  u8,
  i8,
  i16,
  i32,
  i64,
  u16,
  u32,
  u64,
  f16,
  bf16,
  f32,
  f64,
  c64,
  c128,
  f8e4m3fn,
  f8e5m2,
  f8e4m3fnuz,
  f8e5m2fnuz,
};
using enum DType;

struct DTypeInfo {
  std::string_view mlir_name;
  int bytes;
};

constexpr DTypeInfo info(DType dtype) {
  constexpr std::array<DTypeInfo, 19> table{{
      {"i1", 1},       {"ui8", 1},    {"i8", 1},         {"i16", 2},          {"i32", 4},
      {"i64", 8},      {"ui16", 2},   {"ui32", 4},       {"ui64", 8},         {"f16", 2},
      {"bf16", 2},     {"f32", 4},    {"f64", 8},        {"complex<f32>", 8}, {"complex<f64>", 16},
      {"f8E4M3FN", 1}, {"f8E5M2", 1}, {"f8E4M3FNUZ", 1}, {"f8E5M2FNUZ", 1},
  }};
  return table[static_cast<size_t>(dtype)];
}

constexpr int item_size(DType dtype) { return info(dtype).bytes; }
constexpr bool is_complex(DType dtype) { return dtype == c64 || dtype == c128; }
constexpr bool is_float8(DType dtype) { return dtype >= f8e4m3fn; }
constexpr bool is_float(DType dtype) { return dtype >= f16 && !is_complex(dtype); }
constexpr bool is_inexact(DType dtype) { return dtype >= f16; }
constexpr bool is_integer(DType dtype) { return dtype >= u8 && dtype <= u64; }
constexpr bool is_signed_integer(DType dtype) { return dtype >= i8 && dtype <= i64; }
constexpr bool is_unsigned(DType dtype) { return is_integer(dtype) && !is_signed_integer(dtype); }
constexpr DType real_type(DType dtype) { return dtype == c64 ? f32 : dtype == c128 ? f64 : dtype; }
constexpr DType complex_type(DType dtype) { return real_type(dtype) == f64 ? c128 : c64; }
constexpr DType unsigned_of_size(int bytes) {
  return bytes == 1 ? u8 : bytes == 2 ? u16 : bytes == 4 ? u32 : u64;
}

}  // namespace systole
