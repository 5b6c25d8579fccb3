#include "hlo/reduction.h"

#include <algorithm>

#include "base/invariant.h"
#include "hlo/attributes.h"

namespace systole::hlo {
namespace {

std::vector<Type> types_with(const Values& values, const Dims& dims) {
  std::vector<Type> types;
  for (const Value& value : values) {
    expect(value.dims() == values[0].dims(), "shapes differ: ", value.type(), " and ",
           values[0].type());
    types.push_back({value.dtype(), dims});
  }
  return types;
}

std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  for (const Value& value : values) types.push_back(value.type());
  return types;
}

Values append_reduction(Opcode opcode, Values inputs, const Values& initial, const Dims& dims,
                        Attributes&& attributes, const Reducer& reducer) {
  std::vector<Type> types = types_with(inputs, dims);
  Values twice = inputs;
  twice.insert(twice.end(), inputs.begin(), inputs.end());
  Block body = Builder::current().region(types_with(twice, {}), [&](const Values& both) {
    const auto middle = both.begin() + std::ssize(both) / 2;
    return reducer({both.begin(), middle}, {middle, both.end()});
  });
  inputs.insert(inputs.end(), initial.begin(), initial.end());
  return emit_many(opcode, inputs, std::move(types), std::move(attributes), {std::move(body)});
}

Reducer of_one_input(const Combiner& combine) {
  return
      [&](const Values& left, const Values& right) { return Values{combine(left[0], right[0])}; };
}

}  // namespace

Dims reduced_dims(const Value& x, const Dims& dims, bool keepdim) {
  Dims kept = x.dims();
  for (int64_t dim : dims) kept[dim] = 1;
  return keepdim ? kept : drop(kept, dims);
}

Values reduce(const Values& inputs, const Values& initial, const Dims& dims,
              const Reducer& reducer) {
  if (dims.empty()) return inputs;
  const Dims kept = drop(inputs[0].dims(), dims);
  expect(std::ssize(kept) + std::ssize(dims) == inputs[0].rank(), "cannot reduce ",
         inputs[0].type(), " over these dimensions");
  return append_reduction(Opcode::reduce, inputs, initial, kept, attr::Reduce{dims}, reducer);
}

Value reduce(const Value& x, const Operand& initial, const Dims& dims, const Combiner& combine,
             bool keepdim) {
  const Value result =
      reduce(Values{x}, Values{scalar(x.dtype(), initial)}, dims, of_one_input(combine))[0];
  return keepdim ? reshape(result, reduced_dims(x, dims, true)) : result;
}

Value sum(const Value& x, const Dims& dims, bool keepdim) {
  return reduce(x, 0, dims, std::plus<>(), keepdim);
}
Value prod(const Value& x, const Dims& dims, bool keepdim) {
  return reduce(x, 1, dims, std::multiplies<>(), keepdim);
}
Value amax(const Value& x, const Dims& dims, bool keepdim) {
  return reduce(x, lowest(x.dtype()), dims, maximum, keepdim);
}
Value amin(const Value& x, const Dims& dims, bool keepdim) {
  return reduce(x, highest(x.dtype()), dims, minimum, keepdim);
}
Value any(const Value& x) { return amax(x.to(pred), range(x.rank())); }

Dims Window::resolve(const Dims& dims) {
  for (Dims* list : {&strides, &dilations, &input_dilations}) list->resize(dims.size(), 1);
  for (Dims* list : {&low, &high}) list->resize(dims.size(), 0);
  expect(sizes.size() == dims.size(), "a window needs a size for each dimension");
  Dims result;
  for (size_t i = 0; i < dims.size(); ++i) {
    expect(std::min({sizes[i], strides[i], dilations[i], input_dilations[i]}) > 0,
           "a window's sizes, strides and dilations must be positive");
    const int64_t input = dims[i] == 0 ? 0 : (dims[i] - 1) * input_dilations[i] + 1;
    const int64_t room = low[i] + input + high[i] - ((sizes[i] - 1) * dilations[i] + 1);
    result.push_back(room < 0 ? 0 : room / strides[i] + 1);
  }
  return result;
}

Values reduce_window(const Values& inputs, const Values& initial, Window window,
                     const Reducer& reducer) {
  const Dims dims = window.resolve(inputs[0].dims());
  return append_reduction(Opcode::reduce_window, inputs, initial, dims,
                          attr::ReduceWindow{std::move(window)}, reducer);
}

Value scan(const Value& x, const Operand& initial, int64_t dim, const Combiner& combine) {
  if (x.numel() == 0) return x;
  // XLA recognises this window and rewrites it as a tree.
  const int64_t size = x.size(dim);
  return reduce_window(
      {x}, {scalar(x.dtype(), initial)},
      {.sizes = with(Dims(x.rank(), 1), dim, size), .low = with(Dims(x.rank()), dim, size - 1)},
      of_one_input(combine))[0];
}

Value dot_general(const Value& a, const Value& b, const Contraction& contraction, DType dtype) {
  const Dims left = join(contraction.left_batch, contraction.left);
  const Dims right = join(contraction.right_batch, contraction.right);
  expect(a.dtype() == b.dtype() && pick(a.dims(), left) == pick(b.dims(), right),
         "cannot multiply ", a.type(), " and ", b.type());
  const Dims dims = join(pick(a.dims(), contraction.left_batch),
                         join(drop(a.dims(), left), drop(b.dims(), right)));
  if (a.numel() == 0 || b.numel() == 0) return zeros(dims, dtype);
  const bool one_pass = a.dtype() == bf16 || is_float8(a.dtype());
  return emit(Opcode::dot_general, {a, b}, {dtype, dims},
              attr::Dot{contraction, {.matters = !one_pass}});
}

Dims around(int64_t first, const Dims& middle, int64_t last) {
  return join(join({first}, middle), {last});
}

Value padded_for(const Window& window, const Value& image) {
  Dims gaps = window.input_dilations;
  for (int64_t& gap : gaps) --gap;
  return pad(image, 0, around(0, window.low, 0), around(0, window.high, 0), around(0, gaps, 0));
}

Value convolve(const Value& x, const Value& kernel, Window window, Groups groups, DType dtype) {
  const int64_t rank = x.rank() - 2;
  expect(kernel.rank() == x.rank() && kernel.dtype() == x.dtype() &&
             x.size(-1) == kernel.size(-2) * groups.features && x.size(0) % groups.batch == 0 &&
             kernel.size(-1) % (groups.features * groups.batch) == 0,
         "cannot convolve ", x.type(), " with ", kernel.type());
  window.sizes = pick(kernel.dims(), range(rank));
  const Dims dims = around(x.size(0) / groups.batch,
                           window.resolve(pick(x.dims(), range(1, rank + 1))), kernel.size(-1));
  if (x.numel() == 0 || kernel.numel() == 0 || product(dims) == 0) return zeros(dims, dtype);

  Value input = x;
  // Not every backend's convolution can crop.
  if (std::ranges::min(join(window.low, window.high)) < 0) {
    input = padded_for(window, x);
    window.low = window.high = Dims(rank);
    window.input_dilations = Dims(rank, 1);
  }
  return emit(Opcode::convolution, {input, kernel}, {dtype, dims},
              attr::Convolution{std::move(window), groups, {.matters = x.dtype() != bf16}});
}

Values sort(const Values& inputs, int64_t dim) {
  std::vector<Type> types = types_with(inputs, inputs[0].dims());
  if (inputs[0].numel() == 0) return inputs;
  std::vector<Type> pairs;
  for (const Value& input : inputs) pairs.insert(pairs.end(), 2, {input.dtype(), {}});
  Block comparator = Builder::current().region(
      pairs, [](const Values& elements) { return Values{elements[0] < elements[1]}; });
  return emit_many(Opcode::sort, inputs, std::move(types), attr::Sort{dim},
                   {std::move(comparator)});
}

Values top_k(const Value& x, int64_t k) {
  const Dims dims = with(x.dims(), x.rank() - 1, k);
  return emit_many(Opcode::top_k, {x}, {{x.dtype(), dims}, {i32, dims}}, attr::TopK{k});
}

Values while_loop(const Values& state, const std::function<Value(const Values&)>& condition,
                  const RegionBody& body) {
  Builder& builder = Builder::current();
  const std::vector<Type> types = types_of(state);
  Block test = builder.region(types, [&](const Values& now) { return Values{condition(now)}; });
  Block step = builder.region(types, [&](const Values& now) {
    Values next = body(now);
    expect(types_of(next) == types, "a loop's state must keep its types");
    return next;
  });
  return builder.append(Opcode::while_loop, state, types, {}, {std::move(test), std::move(step)});
}

Values for_loop(int64_t count, Values state,
                const std::function<Values(const Value&, const Values&)>& body) {
  state.push_back(scalar(i32, 0));
  state = while_loop(
      state, [&](const Values& now) { return now.back() < count; },
      [&](const Values& now) {
        Values next = body(now.back(), {now.begin(), now.end() - 1});
        next.push_back(now.back() + 1);
        return next;
      });
  state.pop_back();
  return state;
}

}  // namespace systole::hlo
