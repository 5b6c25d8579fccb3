#pragma once

#include <array>
#include <cstdint>
#include <string_view>

// The IR's ops, and what each pass needs to know of them. A pass switches over its own column, with
// no default, so a new entry in one of these enums does not compile until that pass handles it.
namespace systole::hlo {

// How an op works on arrays that are padded to a bound (padding/padder.cpp).
enum class PaddingRule : uint8_t {
  // It cannot, so a function that has it runs at its exact sizes.
  none,
  // As it is, since it never mixes the padding with the elements in use.
  as_data,
  // The others each have a rule of their own.
  bitcast,
  broadcast,
  collective,
  concatenate,
  constant,
  convolution,
  dot,
  dynamic_slice,
  dynamic_update,
  fft,
  gather,
  iota,
  pad,
  reduce,
  reduce_window,
  reshape,
  reverse,
  scatter,
  slice,
  sort,
  top_k,
};

// How an op works on arrays whose dimensions are stored in another order (hlo/channels_last.cpp).
enum class OrderRule : uint8_t {
  // It cannot, so its operands are transposed back.
  none,
  // As it is: each element of its result comes from just those at the same index in its operands.
  elementwise,
  // The others each have a rule of their own.
  broadcast,
  concatenate,
  convolution,
  pad,
  reduce,
  reshape,
  slice,
  transpose,
};

// What an op on floats is to XLA's algebraic simplifier (hlo/as_written.cpp).
enum class Algebra : uint8_t {
  // It moves or picks numbers, or has only the arithmetic of its region.
  none,
  literal,
  sum,
  product,
  quotient,
  // A root, an exponential or the like.
  function,
  // A function only of complex numbers.
  magnitude,
  comparison,
  contraction,
  barrier,
  // Its result may turn out to be any of these, once it is inlined or unrolled.
  unknown,
};

// `free` if XLA usually fuses the op away.
enum class Cost : uint8_t { work, free };

// The columns: opcode, spelling (StableHLO's, unless it names a dialect), and the four enums above.
// clang-format off
#define SYSTOLE_OPCODES(ROW)                                                                       \
  ROW(abs, "abs",                                 as_data,        elementwise, magnitude,   work)  \
  ROW(add, "add",                                 as_data,        elementwise, sum,         work)  \
  ROW(bit_and, "and",                             as_data,        elementwise, none,        work)  \
  ROW(atan2, "atan2",                             as_data,        elementwise, function,    work)  \
  ROW(ceil, "ceil",                               as_data,        elementwise, none,        work)  \
  ROW(compare, "compare",                         as_data,        elementwise, comparison,  work)  \
  ROW(complex, "complex",                         as_data,        elementwise, none,        work)  \
  ROW(convert, "convert",                         as_data,        elementwise, none,        work)  \
  ROW(cosine, "cosine",                           as_data,        elementwise, function,    work)  \
  ROW(divide, "divide",                           as_data,        elementwise, quotient,    work)  \
  ROW(exponential, "exponential",                 as_data,        elementwise, function,    work)  \
  ROW(exponential_minus_one, "exponential_minus_one",                                              \
                                                  as_data,        elementwise, function,    work)  \
  ROW(floor, "floor",                             as_data,        elementwise, none,        work)  \
  ROW(imag, "imag",                               as_data,        elementwise, none,        work)  \
  ROW(is_finite, "is_finite",                     as_data,        elementwise, none,        work)  \
  ROW(log, "log",                                 as_data,        elementwise, function,    work)  \
  ROW(log_plus_one, "log_plus_one",               as_data,        elementwise, function,    work)  \
  ROW(logistic, "logistic",                       as_data,        elementwise, function,    work)  \
  ROW(maximum, "maximum",                         as_data,        elementwise, none,        work)  \
  ROW(minimum, "minimum",                         as_data,        elementwise, none,        work)  \
  ROW(multiply, "multiply",                       as_data,        elementwise, product,     work)  \
  ROW(negate, "negate",                           as_data,        elementwise, none,        work)  \
  ROW(bit_not, "not",                             as_data,        elementwise, none,        work)  \
  ROW(optimization_barrier, "optimization_barrier",                                                \
                                                  as_data,        elementwise, barrier,     free)  \
  ROW(bit_or, "or",                               as_data,        elementwise, none,        work)  \
  ROW(power, "power",                             as_data,        elementwise, function,    work)  \
  ROW(real, "real",                               as_data,        elementwise, none,        work)  \
  ROW(remainder, "remainder",                     as_data,        elementwise, none,        work)  \
  ROW(round_nearest_even, "round_nearest_even",   as_data,        elementwise, none,        work)  \
  ROW(rsqrt, "rsqrt",                             as_data,        elementwise, function,    work)  \
  ROW(select, "select",                           as_data,        elementwise, none,        work)  \
  ROW(shift_left, "shift_left",                   as_data,        elementwise, none,        work)  \
  ROW(shift_right_arithmetic, "shift_right_arithmetic",                                            \
                                                  as_data,        elementwise, none,        work)  \
  ROW(shift_right_logical, "shift_right_logical", as_data,        elementwise, none,        work)  \
  ROW(sign, "sign",                               as_data,        elementwise, none,        work)  \
  ROW(sine, "sine",                               as_data,        elementwise, function,    work)  \
  ROW(sqrt, "sqrt",                               as_data,        elementwise, function,    work)  \
  ROW(subtract, "subtract",                       as_data,        elementwise, sum,         work)  \
  ROW(tan, "tan",                                 as_data,        elementwise, function,    work)  \
  ROW(tanh, "tanh",                               as_data,        elementwise, function,    work)  \
  ROW(bit_xor, "xor",                             as_data,        elementwise, none,        work)  \
  ROW(acos, "chlo.acos",                          as_data,        elementwise, function,    work)  \
  ROW(acosh, "chlo.acosh",                        as_data,        elementwise, function,    work)  \
  ROW(asin, "chlo.asin",                          as_data,        elementwise, function,    work)  \
  ROW(asinh, "chlo.asinh",                        as_data,        elementwise, function,    work)  \
  ROW(atan, "chlo.atan",                          as_data,        elementwise, function,    work)  \
  ROW(atanh, "chlo.atanh",                        as_data,        elementwise, function,    work)  \
  ROW(digamma, "chlo.digamma",                    as_data,        elementwise, function,    work)  \
  ROW(erf, "chlo.erf",                            as_data,        elementwise, function,    work)  \
  ROW(erf_inv, "chlo.erf_inv",                    as_data,        elementwise, function,    work)  \
  ROW(erfc, "chlo.erfc",                          as_data,        elementwise, function,    work)  \
  ROW(lgamma, "chlo.lgamma",                      as_data,        elementwise, function,    work)  \
  ROW(next_after, "chlo.next_after",              as_data,        elementwise, none,        work)  \
  ROW(mask_bits, "systole.mask_bits",             as_data,        elementwise, none,        work)  \
  ROW(bitcast_convert, "bitcast_convert",         bitcast,        none,        none,        work)  \
  ROW(broadcast_in_dim, "broadcast_in_dim",       broadcast,      broadcast,   none,        free)  \
  ROW(concatenate, "concatenate",                 concatenate,    concatenate, none,        work)  \
  ROW(constant, "constant",                       constant,       none,        literal,     work)  \
  ROW(convolution, "convolution",                 convolution,    convolution, contraction, work)  \
  ROW(dot_general, "dot_general",                 dot,            none,        contraction, work)  \
  ROW(dynamic_slice, "dynamic_slice",             dynamic_slice,  none,        none,        work)  \
  ROW(dynamic_update_slice, "dynamic_update_slice",                                                \
                                                  dynamic_update, none,        none,        work)  \
  ROW(fft, "fft",                                 fft,            none,        none,        work)  \
  ROW(gather, "gather",                           gather,         none,        none,        work)  \
  ROW(iota, "iota",                               iota,           none,        literal,     free)  \
  ROW(pad, "pad",                                 pad,            pad,         none,        work)  \
  ROW(reduce, "reduce",                           reduce,         reduce,      none,        work)  \
  ROW(reduce_window, "reduce_window",             reduce_window,  none,        none,        work)  \
  ROW(reshape, "reshape",                         reshape,        reshape,     none,        free)  \
  ROW(reverse, "reverse",                         reverse,        none,        none,        work)  \
  ROW(scatter, "scatter",                         scatter,        none,        none,        work)  \
  ROW(slice, "slice",                             slice,          slice,       none,        work)  \
  ROW(sort, "sort",                               sort,           none,        none,        work)  \
  ROW(top_k, "chlo.top_k",                        top_k,          none,        none,        work)  \
  ROW(transpose, "transpose",                     as_data,        transpose,   none,        free)  \
  ROW(while_loop, "while",                        as_data,        none,        unknown,     work)  \
  ROW(branch, "case",                             as_data,        none,        unknown,     work)  \
  ROW(call, "func.call",                          none,           none,        unknown,     work)  \
  ROW(cholesky, "cholesky",                       none,           none,        none,        work)  \
  ROW(custom_call, "custom_call",                 none,           none,        none,        work)  \
  ROW(triangular_solve, "triangular_solve",       none,           none,        none,        work)  \
  ROW(all_gather, "all_gather",                   collective,     none,        none,        work)  \
  ROW(all_reduce, "all_reduce",                   collective,     none,        none,        work)  \
  ROW(all_to_all, "all_to_all",                   collective,     none,        none,        work)  \
  ROW(reduce_scatter, "reduce_scatter",           collective,     none,        none,        work)
// clang-format on

enum class Opcode : uint8_t {
#define SYSTOLE_ENUMERATOR(opcode, ...) opcode,
  SYSTOLE_OPCODES(SYSTOLE_ENUMERATOR)
#undef SYSTOLE_ENUMERATOR
};

struct OpTraits {
  std::string_view spelling;
  PaddingRule padding;
  OrderRule order;
  Algebra algebra;
  Cost cost;

  constexpr bool takes_work() const { return cost == Cost::work; }
};

// By Opcode.
inline constexpr std::array kOpTraits{
#define SYSTOLE_TRAITS(opcode, spelling, padding, order, algebra, cost) \
  OpTraits{spelling, PaddingRule::padding, OrderRule::order, Algebra::algebra, Cost::cost},
    SYSTOLE_OPCODES(SYSTOLE_TRAITS)
#undef SYSTOLE_TRAITS
};
#undef SYSTOLE_OPCODES

constexpr const OpTraits& traits(Opcode opcode) { return kOpTraits[static_cast<size_t>(opcode)]; }

// Whether its regions hold whole computations, which may use values from outside. Those of a
// reduction or a sort combine two elements, and may not.
constexpr bool is_control_flow(Opcode opcode) {
  return opcode == Opcode::while_loop || opcode == Opcode::branch;
}

}  // namespace systole::hlo
