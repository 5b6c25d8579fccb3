// The IR, padding, and the targets' lowerings.
#include "compile/program.h"
#include "hlo/linalg.h"
#include "lowering/core/forms.h"
#include "lowering/linalg/matmul.h"
#include "padding/variation.h"
#include "support.h"

namespace systole::test {
namespace {

using hlo::Value;

Value total(const Value& x) { return hlo::sum(x, {0}); }

// Of a fragment that was seen at `first` and is now at `now`, under a bound of 48.
std::shared_ptr<const padding::Padded> padded(const hlo::Fragment& first,
                                              const hlo::Fragment& now) {
  Memos memos;
  const padding::VariationPtr variation =
      padding::compare(now, *first.skeleton, nullptr, false, {}, memos);
  return padding::padded(now, *variation, {{{variation->sizes.at(0), 48, true}}}, false, memos);
}

template <class Formula>
std::string text_for(const target::Target& target, const Type& type, const Formula& formula) {
  lowering::Context context(target.facts, *target.forms, f32);
  const auto built = context.fragment.finish({formula(context.fragment.array(type))});
  target.require_supported(built.fragment->function);
  return compile::standalone_text(*built.fragment, {}, hlo::Precision::highest, target);
}

TEST_CASE("each opcode has a spelling of its own") {
  std::set<std::string_view> spellings;
  for (const hlo::OpTraits& row : hlo::kOpTraits) CHECK(spellings.insert(row.spelling).second);
}

TEST_CASE("a digest tells sizes apart, and a skeleton's structure does not") {
  const auto a = fragment_of({f32, {37}}, total), b = fragment_of({f32, {41}}, total);
  CHECK(a->digest == fragment_of({f32, {37}}, total)->digest);
  CHECK(a->digest != b->digest);
  CHECK(a->skeleton->structure == b->skeleton->structure);
  CHECK(a->skeleton->structure != fragment_of({f32, {37}}, negated)->skeleton->structure);
}

TEST_CASE("sizes under one bound share a padded fragment") {
  const auto first = fragment_of({f32, {37}}, total);
  const auto a = padded(*first, *fragment_of({f32, {41}}, total));
  const auto b = padded(*first, *fragment_of({f32, {45}}, total));
  CHECK(a->fragment->sizing == hlo::Sizing::bounded);
  CHECK(a->fragment->digest == b->fragment->digest);
  CHECK(a->arrays[0]->stored.dims == Dims{48});
  CHECK(a->words == std::vector<int32_t>{41});
  CHECK(b->words == std::vector<int32_t>{45});
}

TEST_CASE("an op with no padding rule runs at its exact size") {
  const auto factor = [](const Value& x) { return hlo::xla::cholesky(x); };
  const auto result =
      padded(*fragment_of({f32, {37, 37}}, factor), *fragment_of({f32, {41, 41}}, factor));
  CHECK(result->fragment->sizing == hlo::Sizing::refused);
  const hlo::Function& function = result->fragment->function;
  const auto& instructions = function.body.instructions;
  const auto found =
      std::ranges::find(instructions, hlo::Opcode::cholesky, &hlo::Instruction::opcode);
  REQUIRE(found != instructions.end());
  CHECK(function.types[found->operands[0]].dims == Dims{41, 41});
}

TEST_CASE("padding on the host puts each row at its bound, and back") {
  const padding::Layout layout(u8, {{{2, 2}, {3, 4, true}}});
  const std::array<unsigned char, 6> dense{1, 2, 3, 4, 5, 6};
  std::array<unsigned char, 8> stored{};
  std::array<unsigned char, 6> again{};
  padding::pad(layout, std::as_bytes(std::span(dense)).data(),
               std::as_writable_bytes(std::span(stored)).data());
  CHECK(stored == std::array<unsigned char, 8>{1, 2, 3, 0, 4, 5, 6, 0});
  padding::unpad(layout, std::as_bytes(std::span(stored)).data(),
                 std::as_writable_bytes(std::span(again)).data());
  CHECK(again == dense);
}

TEST_CASE("a TPU gets no 64-bit dot") {
  const auto square = [](const Value& x) { return lowering::matmul(x, x); };
  CHECK(mentions(text_for(target::named("cpu"), {i64, {2, 2}}, square), "dot_general"));
  CHECK_FALSE(mentions(text_for(target::named("tpu"), {i64, {2, 2}}, square), "dot_general"));
}

TEST_CASE("only the CPU sums in stages") {
  const auto sum = [](const Value& x) { return lowering::fast_sum(x, {0}); };
  CHECK(mentions(text_for(target::named("cpu"), {f32, {8192}}, sum), "tensor<16x512xf32>"));
  CHECK_FALSE(mentions(text_for(target::named("tpu"), {f32, {8192}}, sum), "reshape"));
}

TEST_CASE("what would abort a TPU's compiler is refused") {
  CHECK_NOTHROW(text_for(target::named("cpu"), {c128, {2}}, sine));
  CHECK_THROWS_WITH(text_for(target::named("tpu"), {c128, {2}}, sine),
                    "a TPU has no complex128 sine");
}

TEST_CASE("a plugin's file is known by its name, and not by its folder") {
  CHECK(target::of_library("/cuda/libtpu.so").name == "tpu");
  CHECK(target::of_library("/libtpu/xla_cuda_plugin.so").name == "cuda");
  CHECK(target::of_library("/libtpu/cuda/other.so").name == "cpu");
}

}  // namespace
}  // namespace systole::test
