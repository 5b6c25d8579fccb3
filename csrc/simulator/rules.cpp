#include "simulator/rules.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <utility>

#include "base/error.h"

namespace systole::simulator {
namespace {

constexpr int64_t kLanes = 128, kSublanes = 8;
constexpr size_t kMostArguments = 2000;
constexpr size_t kNowhere = std::string_view::npos;

int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// The `take` functions remove what they read from the start of `text`.
bool take_through(std::string_view& text, std::string_view mark) {
  const size_t place = text.find(mark);
  if (place != kNowhere) text.remove_prefix(place + mark.size());
  return place != kNowhere;
}

std::optional<int64_t> take_number(std::string_view& text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc() ? std::optional(number) : std::nullopt;
}

// As in "2x3xf32>".
Type take_type(std::string_view& text) {
  Dims dims;
  while (const auto size = take_number(text)) {
    dims.push_back(*size);
    take_through(text, "x");
  }
  for (auto dtype = pred; dtype <= f8e5m2fnuz; dtype = DType(static_cast<int>(dtype) + 1)) {
    if (text.starts_with(std::string(info(dtype).mlir_name) + '>')) return {dtype, dims};
  }
  fail("unknown element type: ", text.substr(0, text.find('>')));
}

uint64_t take_varint(std::string_view& text) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !text.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(text[0]);
    text.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) break;
  }
  return value;
}

// Each field of our protocol buffers is a number, eight bytes, or a length and that many bytes.
struct Field {
  uint64_t value;
  std::string_view bytes;
};

std::vector<Field> fields_of(std::string_view message, uint64_t number) {
  constexpr uint64_t kEightBytes = 1, kHasLength = 2;
  std::vector<Field> fields;
  while (!message.empty()) {
    const uint64_t tag = take_varint(message), kind = tag & 7;
    const uint64_t value = kind == kEightBytes ? 8 : take_varint(message);
    const std::string_view bytes =
        message.substr(0, kind == kEightBytes || kind == kHasLength ? value : 0);
    message.remove_prefix(bytes.size());
    if (tag >> 3 == number) fields.push_back({value, bytes});
  }
  return fields;
}

bool has_tupled_arguments(std::string_view options) {
  constexpr uint64_t kTupled = 2;
  const std::vector<Field> fields = fields_of(options, kTupled);
  return !fields.empty() && fields.back().value != 0;
}

// Whether an instruction of this name has `types` in the text of its signature.
bool has(std::string_view stablehlo, std::string_view instruction, std::string_view types) {
  while (take_through(stablehlo, instruction)) {
    std::string_view line = stablehlo.substr(0, stablehlo.find('\n'));
    if (take_through(line, " : (") && take_through(line, types)) return true;
  }
  return false;
}

}  // namespace

int64_t tiled_bytes(const Type& type) {
  const Dims& dims = type.dims;
  if (dims.size() < 2 || type.bytes() == 0)
    return round_up(type.numel(), kLanes) * item_size(type.dtype);
  int64_t least = INT64_MAX;
  for (size_t minor = 0; minor < dims.size(); ++minor) {
    for (size_t major = 0; major < dims.size(); ++major) {
      if (minor == major) continue;
      const int64_t rows = std::min<int64_t>(kSublanes, std::bit_ceil<uint64_t>(dims[major]));
      const int64_t others = type.bytes() / dims[minor] / dims[major];
      least = std::min(least, others * round_up(dims[minor], kLanes) * round_up(dims[major], rows));
    }
  }
  return least;
}

Signature::Signature(std::string_view declaration) {
  std::string_view inputs = declaration.substr(0, declaration.find("->"));
  std::string_view outputs = declaration.substr(inputs.size());
  while (take_through(outputs, "tensor<")) results.push_back(take_type(outputs));
  donors.resize(results.size());
  while (take_through(inputs, "tensor<")) {
    parameters.push_back(take_type(inputs));
    std::string_view attributes = inputs.substr(0, inputs.find('%'));
    if (take_through(attributes, "tf.aliasing_output = "))
      donors.at(take_number(attributes).value_or(-1)) = parameters.size() - 1;
  }
}

std::string_view main_declaration(std::string_view stablehlo) {
  require(take_through(stablehlo, "@main("), "the program is no StableHLO text with a @main");
  return stablehlo.substr(0, stablehlo.find('\n'));
}

Dims assigned_chips(std::string_view options) {
  // The way from a CompileOptionsProto to the lists of ids in its device assignment.
  std::vector<Field> lists{{0, options}};
  for (const uint64_t number : {3, 9, 3, 1}) {
    for (const Field& outer : std::exchange(lists, {}))
      std::ranges::copy(fields_of(outer.bytes, number), std::back_inserter(lists));
  }
  Dims chips;
  for (Field& list : lists) {
    while (!list.bytes.empty()) chips.push_back(static_cast<int64_t>(take_varint(list.bytes)));
  }
  return chips;
}

void require_fit_for_tpu(std::string_view stablehlo, std::string_view options) {
  const size_t arguments = Signature(main_declaration(stablehlo)).parameters.size();
  require(arguments <= kMostArguments || has_tupled_arguments(options), "a TPU takes at most ",
          kMostArguments, " arguments unless they are tupled, and this program has ", arguments);
  require(!has(stablehlo, "stablehlo.dot_general", "i64>"), "a TPU has no 64-bit integer dot");
  require(!has(stablehlo, "stablehlo.bitcast_convert", "tensor<i64>) -> (tensor<f64>"),
          "a TPU's float64 does not have IEEE's bits");
}

}  // namespace systole::simulator
