// Reading and writing single elements: gather, scatter, take and put.
#include "lowering/index/scatter.h"

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/index/sort.h"

namespace systole::lowering {
namespace {

// A smaller table is cheaper to widen than its indices are to sort.
constexpr int64_t kLeastSparseTable = 1 << 20;

Addressing along(int64_t dim, int64_t rank) {
  const Dims others = drop(range(rank), {dim});
  return {{dim}, others, others};
}

Value corner(const Value& x, const Dims& sizes) {
  require(x.rank() == std::ssize(sizes), "the index has another rank");
  return cropped(x, sizes);
}

// What the index of a gather or scatter addresses. Dimensions along which the index is expanded are
// taken whole, so that rows move instead of single elements.
class Elements {
 public:
  Elements(const Value& x, int64_t dim, const Tensor& index) {
    Value at = at_least_1d(index);
    require(at.rank() == x.rank(), "the index has another rank");
    reach_ = with(at.dims(), dim, x.size(dim));
    addressing_.indexed = {dim};
    Dims whole;
    for (int64_t other = 0; other < x.rank(); ++other) {
      if (other != dim && index.strides[other] == 0) {
        whole.push_back(other);
        at = narrow(at, other, 0, 1);
        continue;
      }
      if (other != dim) {
        addressing_.batch.push_back(other);
        addressing_.index_batch.push_back(std::ssize(order_));
      }
      order_.push_back(other);
    }
    coordinates_ = reshape(checked_index(at, x.size(dim), ErrorKind::runtime),
                           join(pick(at.dims(), order_), {1}));
    order_ = join(order_, whole);
  }

  Value take(const Value& x) const {
    return transpose(gather(corner(x, reach_), coordinates_, addressing_),
                     inverse_permutation(order_));
  }

  Value put(const Value& x, const Value& updates, const Combiner& combine) const {
    const Value part =
        scatter(corner(x, reach_), coordinates_, transpose(updates, order_), addressing_, combine);
    return dynamic_update_slice(x, part, Values(x.rank(), scalar(i32, 0)));
  }

  // The part of `x` that the index reaches, with repeats left out, and the same elements of that.
  std::pair<Value, Elements> compacted(const Value& x) const {
    const int64_t dim = addressing_.indexed[0];
    const Slots slots(coordinates_, inverse_permutation(order_)[dim]);
    Elements distinct = *this, within = *this;
    distinct.coordinates_ = slots.index;
    const Value part = distinct.take(x);
    within.coordinates_ = slots.of_index;
    within.reach_ = part.dims();
    return {part, within};
  }

 private:
  // The corner of the tensor that the index covers.
  Dims reach_;
  Value coordinates_;
  Addressing addressing_;
  // Takes the index's dimensions to [positions..., whole...].
  Dims order_;
};

Value gather_elements(const Tensor& self, Dim dim, const Tensor& index, Unused /*sparse_grad*/) {
  if (index.numel() == 0) return zeros(index.dims(), self.dtype());
  const Value x = at_least_1d(self);
  return reshape(Elements(x, dim, index).take(x), index.dims());
}

// With an empty `how`, the source replaces the elements.
Value scatter_elements(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source,
                       const std::string& how, bool include_self) {
  require(source.is_number || source.dtype() == self.dtype(), "the source has another dtype");
  if (index.numel() == 0) return self;
  const Value x = at_least_1d(self);
  const Elements elements(x, dim, index);
  const Dims dims = at_least_1d(index).dims();
  const Value updates = source.is_number ? broadcast_to(source.checked_to(x.dtype()), dims)
                                         : corner(at_least_1d(source), dims);
  const auto reduced = [&](const Value& into, const Elements& at) {
    return reduce_into(into, updates, how, include_self, std::bind_front(&Elements::put, &at));
  };
  const Put put = without_widening(std::bind_front(&Elements::put, &elements));
  if (how.empty()) return reshape(put(x, updates, nullptr), self.dims());
  if (!is_sparse_update(x, updates)) return reshape(reduced(x, elements), self.dims());
  // Repeats of an index all write the same result.
  const auto [part, within] = elements.compacted(x);
  return put(x, within.take(reduced(part, within)), nullptr);
}

Value scatter_replace(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source) {
  return scatter_elements(self, dim, index, source, "", true);
}

Value scatter_combine(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source,
                      const std::string& how) {
  require(how == "add" || how == "multiply", "unknown reduction");
  return scatter_elements(self, dim, index, source, how == "add" ? "sum" : "prod", true);
}

Value scatter_reduce(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source,
                     const std::string& how, bool include_self) {
  // This refuses an unknown name even where the index is empty.
  const Reduction known(how, self.dtype());
  return scatter_elements(self, dim, index, source, how, include_self);
}

Value flat_index(const Tensor& self, const Tensor& index) {
  require(index.dtype() == i64 && (self.numel() > 0 || index.numel() == 0),
          "the index must be int64, and the tensor must have elements");
  return flatten(checked_index(index, self.numel(), ErrorKind::index, true));
}

Value take(const Tensor& self, const Tensor& index) {
  return reshape(take_along(flatten(self), 0, flat_index(self, index)), index.dims());
}

Value put(const Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  const Value at = flat_index(self, index);
  const Put write =
      without_widening([&](const Value& x, const Value& updates, const Combiner& combine) {
        return put_along(x, 0, at, updates, combine);
      });
  return reshape(
      write(flatten(self), flatten(source), accumulate ? Combiner(std::plus<>()) : nullptr),
      self.dims());
}

const Lowerings lowerings{
    {"gather", gather_elements},
    {"scatter.src", scatter_replace},
    {"scatter.value", scatter_replace},
    {"scatter.reduce", scatter_combine},
    {"scatter.value_reduce", scatter_combine},
    {"scatter_add",
     [](const Tensor& self, Dim dim, const Tensor& index, const Tensor& source) {
       return scatter_elements(self, dim, index, source, "sum", true);
     }},
    {"scatter_reduce.two", scatter_reduce},
    {"take", take},
    {"put_", put},
};

}  // namespace

Value take_along(const Value& x, int64_t dim, const Value& index) {
  return gather(x, unsqueeze(index, index.rank()), along(dim, x.rank()));
}

Value put_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                const Combiner& combine) {
  return scatter(x, unsqueeze(index, index.rank()), updates, along(dim, x.rank()), combine);
}

Value put_once_along(const Value& x, int64_t dim, const Value& index, const Value& updates) {
  Addressing addressing = along(dim, x.rank());
  addressing.is_unique = true;
  return scatter(x, unsqueeze(index, index.rank()), updates, addressing);
}

bool is_sparse_update(const Value& table, const Value& updates) {
  return table.dtype() != opmath(table.dtype()) && table.numel() >= kLeastSparseTable &&
         updates.numel() > 0 && 2 * updates.numel() <= table.numel();
}

Put without_widening(Put put) {
  return [put = std::move(put)](const Value& x, const Value& updates, const Combiner& combine) {
    const DType dtype = x.dtype(), bits = forms().dtype_for_partial_write(dtype, x.type().bytes());
    if (bits == dtype || !is_sparse_update(x, updates)) return put(x, updates, combine);
    const Combiner on_bits = [&](const Value& old, const Value& update) {
      return bitcast(combine(bitcast(old, dtype), bitcast(update, dtype)), bits);
    };
    return bitcast(put(bitcast(x, bits), bitcast(updates, bits), combine ? on_bits : nullptr),
                   dtype);
  };
}

// An index's slot is where it first appears in sorted order. The second sort takes that back to the
// given order, for which a scatter would move single elements.
Slots::Slots(const Value& indices, int64_t dim) {
  const Values sorted = sort_with_indices(indices, dim);
  const Value place = iota(indices.dims(), dim);
  is_used = (place == 0) | (sorted[0] != pad_dim(sorted[0], 0, dim, 1, -1));
  const Value first = scan(select(is_used, place, 0), 0, dim, maximum);
  index = sorted[0];
  of_index = sort({sorted[1], first}, dim)[1];
}

Reduction::Reduction(const std::string& name, DType dtype) {
  if (name == "sum" || name == "mean") {
    identity = scalar(dtype, 0);
    combine = std::plus<>();
  } else if (name == "prod") {
    identity = scalar(dtype, 1);
    combine = std::multiplies<>();
  } else if (name == "amax" || name == "max") {
    identity = lowest(dtype);
    combine = maximum;
  } else {
    require(name == "amin" || name == "min", "unknown reduction");
    identity = highest(dtype);
    combine = minimum;
  }
}

Value reduce_into(const Value& x, const Value& updates, const std::string& how, bool include_self,
                  const Put& put) {
  const DType dtype = x.dtype(), wide = opmath(dtype);
  const Reduction reduction(how, wide);
  const Value hits = put(zeros(x.dims(), i32), full(updates.dims(), i32, 1), std::plus<>());
  const Value start = include_self ? x.to(wide) : select(hits > 0, reduction.identity, x.to(wide));
  const Value total = put(start, updates.to(wide), reduction.combine);
  if (how != "mean") return total.to(dtype);
  require(dtype != pred, "bool has no mean");
  const Value count = include_self ? hits + 1 : maximum(hits, 1);
  if (is_inexact(dtype)) return (total / count.to(wide)).to(dtype);
  // The mean of integers rounds down.
  const auto [a, b] = convert(promote(dtype, i32), total, count);
  return (a / b - (a % b < 0).to(a.dtype())).to(dtype);
}

}  // namespace systole::lowering
