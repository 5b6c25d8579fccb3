#include "hlo/attributes.h"

#include <algorithm>
#include <bit>
#include <charconv>

namespace systole::hlo {
namespace {

template <class AnyAttributes>
auto* precision_in(AnyAttributes* attributes) {
  auto* dot = std::get_if<attr::Dot>(attributes);
  auto* convolution = std::get_if<attr::Convolution>(attributes);
  return dot ? &dot->precision : convolution ? &convolution->precision : nullptr;
}

// The spellings of each enum, in its order.
constexpr std::array kPrecisions{"DEFAULT", "HIGH", "HIGHEST"};
constexpr std::array kComparisons{"EQ", "NE", "LT", "LE", "GT", "GE"};
constexpr std::array kFftKinds{"FFT", "IFFT", "RFFT", "IRFFT"};

// Without it, the members of a group would be replicas. An all_to_all's never are.
constexpr const char* kByChip = ", use_global_device_ids";

const char* boolean(bool value) { return value ? "true" : "false"; }

// The ways to write a list of numbers.
// clang-format off
struct Bare { const Dims& numbers; };   // 1, 2
struct List { const Dims& numbers; };   // [1, 2]
struct Array { const Dims& numbers; };  // array<i64: 1, 2>
// clang-format on

class AttributePrinter {
 public:
  explicit AttributePrinter(std::string& text) : text_(text) {}

  void operator()(const attr::AllGather& a) {
    put("all_gather_dim = ", a.dim, " : i64, ", a.groups, kByChip);
  }
  void operator()(const attr::AllReduce& a) { put(a.groups, kByChip); }
  void operator()(const attr::AllToAll& a) {
    put("split_dimension = ", a.split_dim, " : i64, concat_dimension = ", a.concat_dim,
        " : i64, split_count = ", a.groups.size, " : i64, ", a.groups);
  }
  void operator()(const attr::Broadcast& a) { put("broadcast_dimensions = ", Array{a.mapping}); }
  void operator()(const attr::Call& a) { put("callee = @", a.callee); }
  void operator()(const attr::Cholesky& a) { put("lower = ", boolean(a.lower)); }
  void operator()(const attr::Compare& a) {
    put("comparison_direction = #stablehlo<comparison_direction ",
        kComparisons[static_cast<size_t>(a.direction)], ">");
    // Without this, constants are folded as if they were unsigned.
    if (a.is_signed) put(", compare_type = #stablehlo<comparison_type SIGNED>");
  }
  void operator()(const attr::Concatenate& a) { put("dimension = ", a.dim, " : i64"); }
  void operator()(const attr::Constant& a) {
    put("value = dense<");
    if (a.dtype == pred) {
      put(boolean(a.bits != 0));
    } else if (is_float(a.dtype) || a.dtype == u64) {
      put("0x");
      append_digits(static_cast<uint64_t>(a.bits), 16);
    } else {
      put(a.bits);
    }
    put("> : tensor<", info(a.dtype).mlir_name, ">");
  }
  void operator()(const attr::Convolution& a) {
    const Dims space = range(std::ssize(a.window.strides));
    put("dimension_numbers = #stablehlo.conv<[b, ", Bare{space}, ", f]x[", Bare{space},
        ", i, o]->[b, ", Bare{space}, ", f]>");
    put(", window_strides = ", Array{a.window.strides});
    put(", lhs_dilation = ", Array{a.window.input_dilations});
    put(", rhs_dilation = ", Array{a.window.dilations});
    put(", feature_group_count = ", a.groups.features, " : i64");
    put(", batch_group_count = ", a.groups.batch, " : i64");
    append_edges(a.window);
    put(a.precision);
  }
  void operator()(const attr::CustomCall& a) {
    put("call_target_name = \"", a.target, "\", backend_config = \"", a.config, "\"");
  }
  void operator()(const attr::Dot& a) {
    put("dot_dimension_numbers = #stablehlo.dot<");
    put("lhs_batching_dimensions = ", List{a.contraction.left_batch});
    put(", rhs_batching_dimensions = ", List{a.contraction.right_batch});
    put(", lhs_contracting_dimensions = ", List{a.contraction.left});
    put(", rhs_contracting_dimensions = ", List{a.contraction.right}, ">", a.precision);
  }
  void operator()(const attr::DynamicSlice& a) { put("slice_sizes = ", Array{a.sizes}); }
  void operator()(const attr::Fft& a) {
    put("fft_type = #stablehlo<fft_type ", kFftKinds[static_cast<size_t>(a.kind)],
        ">, fft_length = array<i64: ", a.length, ">");
  }
  void operator()(const attr::ForeignCall& a) {
    put("call_target_name = \"", a.target, "\", api_version = 4 : i32");
    put(", backend_config = {numbers = ", Array{a.numbers}, "}");
    if (!a.is_in_place) return;
    put(", output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices = [], "
        "operand_index = 0, operand_tuple_indices = []>]");
  }
  void operator()(const attr::Gather& a) {
    const Addressing& addressing = a.indexing.addressing;
    put("dimension_numbers = #stablehlo.gather<offset_dims = ", List{a.indexing.window_dims});
    put(", collapsed_slice_dims = ", List{sorted(addressing.indexed)});
    put(", operand_batching_dims = ", List{addressing.batch});
    put(", start_indices_batching_dims = ", List{addressing.index_batch});
    put(", start_index_map = ", List{addressing.indexed});
    put(", index_vector_dim = ", a.indexing.index_vector_dim, ">");
    put(", slice_sizes = ", Array{a.slice_sizes});
  }
  void operator()(const attr::Iota& a) { put("iota_dimension = ", a.dim, " : i64"); }
  void operator()(const attr::Pad& a) {
    put("edge_padding_low = ", Array{a.low}, ", edge_padding_high = ", Array{a.high},
        ", interior_padding = ", Array{a.interior});
  }
  void operator()(const attr::Reduce& a) { put("dimensions = ", Array{a.dims}); }
  void operator()(const attr::ReduceScatter& a) {
    put("scatter_dimension = ", a.dim, " : i64, ", a.groups, kByChip);
  }
  void operator()(const attr::ReduceWindow& a) {
    put("window_dimensions = ", Array{a.window.sizes});
    put(", window_strides = ", Array{a.window.strides});
    put(", window_dilations = ", Array{a.window.dilations});
    put(", base_dilations = ", Array{a.window.input_dilations});
    append_edges(a.window);
  }
  void operator()(const attr::Reverse& a) { put("dimensions = ", Array{a.dims}); }
  void operator()(const attr::Scatter& a) {
    const Addressing& addressing = a.indexing.addressing;
    put("scatter_dimension_numbers = #stablehlo.scatter<");
    put("update_window_dims = ", List{a.indexing.window_dims});
    put(", inserted_window_dims = ", List{sorted(addressing.indexed)});
    put(", input_batching_dims = ", List{addressing.batch});
    put(", scatter_indices_batching_dims = ", List{addressing.index_batch});
    put(", scatter_dims_to_operand_dims = ", List{addressing.indexed});
    put(", index_vector_dim = ", a.indexing.index_vector_dim, ">");
    if (addressing.is_unique) put(", unique_indices = true");
  }
  void operator()(const attr::Slice& a) {
    put("start_indices = ", Array{a.starts}, ", limit_indices = ", Array{a.limits},
        ", strides = ", Array{a.steps});
  }
  void operator()(const attr::Sort& a) { put("dimension = ", a.dim, " : i64, is_stable = true"); }
  void operator()(const attr::TopK& a) { put("k = ", a.k, " : i64"); }
  void operator()(const attr::Transpose& a) { put("permutation = ", Array{a.permutation}); }
  void operator()(const attr::TriangularSolve& a) {
    put("left_side = true, unit_diagonal = false, lower = ", boolean(a.lower),
        ", transpose_a = #stablehlo<transpose NO_TRANSPOSE>");
  }

 private:
  static Dims sorted(Dims dims) {
    std::ranges::sort(dims);
    return dims;
  }

  template <class... Parts>
  void put(const Parts&... parts) {
    (append(parts), ...);
  }

  template <class Integer>
  void append_digits(Integer number, int base) {
    std::array<char, 20> digits{};
    text_.append(digits.begin(), std::to_chars(digits.begin(), digits.end(), number, base).ptr);
  }

  void append(std::string_view piece) { text_ += piece; }
  void append(int64_t number) { append_digits(number, 10); }
  void append(Bare list) {
    for (size_t i = 0; i < list.numbers.size(); ++i) put(i > 0 ? ", " : "", list.numbers[i]);
  }
  void append(List list) { put("[", Bare{list.numbers}, "]"); }
  void append(Array list) {
    put(list.numbers.empty() ? "array<i64" : "array<i64: ", Bare{list.numbers}, ">");
  }

  void append(const ReplicaGroups& groups) {
    // A placeholder, as for the precision below.
    if (groups.members.empty()) return put("replica_groups = $G", groups.slot, "x", groups.size);
    const int64_t count = std::ssize(groups.members) / groups.size;
    put("replica_groups = dense<[");
    for (int64_t i = 0; i < count; ++i) {
      put(i > 0 ? ", " : "",
          List{pick(groups.members, range(i * groups.size, (i + 1) * groups.size))});
    }
    put("]> : tensor<", count, "x", groups.size,
        "xi64>, channel_handle = ", "#stablehlo.channel_handle<handle = ", groups.channel,
        ", type = 0>");
  }

  void append(const PrecisionConfig& precision) {
    if (!precision.matters) return;
    // A placeholder, which is only ever in the text that a fragment's digest is made from.
    if (!precision.chosen) return put(", precision_config = [$P, $P]");
    const char* name = kPrecisions[static_cast<size_t>(*precision.chosen)];
    put(", precision_config = [#stablehlo<precision ", name, ">, #stablehlo<precision ", name,
        ">]");
  }

  void append_edges(const Window& window) {
    put(", padding = dense<");
    for (size_t i = 0; i < window.low.size(); ++i)
      put(i > 0 ? ", [" : "[[", window.low[i], ", ", window.high[i], "]");
    put(window.low.empty() ? "" : "]", "> : tensor<", std::ssize(window.low), "x2xi64>");
  }

  std::string& text_;
};

}  // namespace

AttributesPtr share(Attributes&& attributes) {
  return std::make_shared<const Attributes>(std::move(attributes));
}

double float_value(const attr::Constant& constant) {
  return constant.dtype == f64 ? std::bit_cast<double>(constant.bits)
                               : std::bit_cast<float>(static_cast<uint32_t>(constant.bits));
}

const PrecisionConfig* precision_of(const Instruction& instruction) {
  return precision_in(instruction.attributes.get());
}

void choose_precision(Instruction& instruction, Precision precision) {
  const PrecisionConfig* config = precision_of(instruction);
  if (config == nullptr || !config->matters || config->chosen) return;
  Attributes attributes = *instruction.attributes;
  precision_in(&attributes)->chosen = precision;
  instruction.attributes = share(std::move(attributes));
}

void print_attributes(const Attributes& attributes, std::string& text) {
  std::visit(AttributePrinter(text), attributes);
}

}  // namespace systole::hlo
