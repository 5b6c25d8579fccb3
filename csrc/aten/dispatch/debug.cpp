#include "aten/dispatch/debug.h"

#include <algorithm>

namespace systole::aten {
namespace {

using Built = hlo::FragmentBuilder::Built;

const Memos::Kind<Built> kNanChecks(48 << 20, [](const Built& built) {
  return built.fragment->host_bytes();
});

Built nan_check(const hlo::Fragment& fragment) {
  hlo::FragmentBuilder builder;
  const auto add = [&](hlo::Value& found, const Type& type) {
    const hlo::Value array = builder.array(type);
    if (is_inexact(type.dtype)) found = found | hlo::any(hlo::is_nan(array));
  };
  hlo::Value before = hlo::scalar(pred, 0), after = before;
  for (size_t i = 0; i < fragment.array_count; ++i)
    add(before, fragment.function.types[fragment.function.body.parameters[i]]);
  for (const hlo::TypePtr& type : fragment.results) add(after, *type);
  builder.check(
      after & ~before, {},
      {ErrorKind::runtime,
       "NaN was made from inputs that had none. To allow that, set torch.tpu.check_nan = False"});
  return builder.finish({});
}

}  // namespace

bool has_nan_number(const Call& call) {
  return std::ranges::any_of(call.operands, [](const c10::IValue* operand) {
    if (operand->isTensor() && on_tpu(operand->toTensor())) return false;
    const c10::complex<double> number = host_number(*operand).toComplexDouble();
    return std::isnan(number.real()) || std::isnan(number.imag());
  });
}

void record_nan_check(Recording& recording, const trace::Op& op, const hlo::Fragment& fragment,
                      std::span<const trace::Slot> inputs, trace::Slot first_result) {
  if (std::ranges::none_of(fragment.results,
                           [](const hlo::TypePtr& type) { return is_inexact(type->dtype); }))
    return;
  const auto built = memos().get(kNanChecks, OpKey::of(fragment.digest),
                                 [&] { return std::make_shared<Built>(nan_check(fragment)); });
  const auto input_count = static_cast<int>(inputs.size());
  std::vector<trace::Slot> operands;
  for (int used : built->arrays)
    operands.push_back(used < input_count ? inputs[used] : first_result + used - input_count);
  recording.record(op, built->fragment, operands);
}

}  // namespace systole::aten
