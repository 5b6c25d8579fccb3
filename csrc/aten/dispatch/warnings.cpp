#include "aten/dispatch/warnings.h"

#include <ATen/Context.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/native/Resize.h>

#include <map>

#include "aten/dispatch/signature.h"
#include "trace/capture.h"

namespace systole::aten {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using c10::FunctionSchema;

void too_few_samples(const FunctionSchema& schema, Arguments arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  int64_t samples = self.numel();
  if (samples > 1 && !arguments[1].isNone() && !arguments[1].toListRef().empty()) {
    samples = 1;
    for (const c10::IValue& dim : arguments[1].toListRef()) samples *= self.size(dim.toInt());
  }
  const double correction = arguments[2].isNone() ? 1 : arguments[2].toScalar().toDouble();
  if (static_cast<double>(samples) > correction) return;
  warn([name = std::string(base_name(schema.name())), samples, correction] {
    TORCH_WARN(name, "(): degrees of freedom is <= 0. The correction (", correction,
               ") must be less than the number of elements behind each result (", samples, ").");
  });
}

void inexact_integers(const FunctionSchema& schema, Arguments arguments) {
  const c10::ScalarType type = arguments[0].toTensor().scalar_type();
  const std::optional<DType> dtype = compute_dtype(type);
  if (!dtype || !is_float(*dtype)) return;
  const int digits = type == at::kDouble  ? 53
                     : type == at::kFloat ? 24
                     : type == at::kHalf  ? 11
                                          : 8;
  const int64_t most = int64_t{1} << digits;
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (!arguments[i].isInt()) continue;
    const int64_t open_end = schema.arguments()[i].name() == "to" ? 1 : 0;
    if (arguments[i].toInt() >= -most + open_end && arguments[i].toInt() <= most + open_end)
      continue;
    warn([type, digits, name = open_end != 0 ? "to - 1" : "from"] {
      TORCH_WARN(name, " is out of bounds [-(2^", digits, "), 2^", digits, "]. Beyond those, ",
                 type, " lacks some whole numbers, so the draws are not uniform.");
    });
  }
}

void alert(const char* caller) {
  warn([caller] { at::Context::alertNotDeterministic(caller); });
}

void racing_put(const FunctionSchema& /*schema*/, Arguments arguments) {
  const bool accumulates = arguments[3].toBool();
  if (!accumulates) alert("put_");
}

void racing_unpool(const FunctionSchema& schema, Arguments /*arguments*/) {
  alert(schema.name().ends_with("2d") ? "max_unpooling2d_forward_out"
                                      : "max_unpooling3d_forward_out");
}

void byte_condition(const FunctionSchema& /*schema*/, Arguments arguments) {
  if (arguments[0].toTensor().scalar_type() != at::kByte) return;
  warn([] {
    TORCH_WARN_ONCE(
        "where received a uint8 condition tensor, which is deprecated. Pass a bool one.");
  });
}

void scatter_with_reduce(const FunctionSchema& /*schema*/, Arguments arguments) {
  if (!arguments[3].isTensor() || arguments.size() < 5 || !arguments[4].isString()) return;
  warn([] {
    TORCH_WARN_ONCE(
        "The reduce argument of torch.scatter with Tensor src is deprecated. Use "
        "torch.scatter_reduce.");
  });
}

void old_cholesky(const FunctionSchema& /*schema*/, Arguments /*arguments*/) {
  warn([] { TORCH_WARN_ONCE("torch.cholesky is deprecated in favor of torch.linalg.cholesky."); });
}

void old_triangular_solve(const FunctionSchema& /*schema*/, Arguments /*arguments*/) {
  warn([] {
    TORCH_WARN_ONCE(
        "torch.triangular_solve is deprecated in favor of torch.linalg.solve_triangular, which "
        "takes its two tensors in the other order.");
  });
}

void beta_index_reduce(const FunctionSchema& /*schema*/, Arguments /*arguments*/) {
  warn([] { TORCH_WARN_ONCE("index_reduce() is in beta and PyTorch may change it."); });
}

}  // namespace

void warn(Warning warning) {
  if (trace::context.capture == nullptr) return warning();
  trace::context.capture->warnings.push_back(std::move(warning));
}

WarningRule warning_rule(const FunctionSchema& schema) {
  static const auto& rules = *new std::map<std::string_view, WarningRule>{
      {"var", too_few_samples},           {"std", too_few_samples},
      {"var_mean", too_few_samples},      {"std_mean", too_few_samples},
      {"random", inexact_integers},       {"put", racing_put},
      {"max_unpool2d", racing_unpool},    {"max_unpool3d", racing_unpool},
      {"where", byte_condition},          {"scatter", scatter_with_reduce},
      {"cholesky", old_cholesky},         {"triangular_solve", old_triangular_solve},
      {"index_reduce", beta_index_reduce}};
  const auto rule = rules.find(base_name(schema.name()));
  return rule == rules.end() ? nullptr : rule->second;
}

void resize_out(std::string_view op, const at::Tensor& out, c10::IntArrayRef sizes) {
  static constexpr std::array<std::string_view, 9> kSilent{
      "addbmm",   "bernoulli", "eye",         "linspace", "log_sigmoid_forward",
      "logspace", "mode",      "multinomial", "randperm"};
  if (out.numel() > 0 && std::ranges::find(kSilent, base_name(op)) != kSilent.end()) {
    out.resize_(sizes);
  } else {
    at::native::resize_output(out, sizes);
  }
}

}  // namespace systole::aten
