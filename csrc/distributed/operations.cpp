#include "distributed/operations.h"

#include "aten/device/common.h"

namespace systole::distributed {
namespace {

using Kind = Collective::Kind;
using Op = c10d::ReduceOp;

// Spans the ops that prepare a collective.
class Preparation {
 public:
  Preparation(Context context, const char* name, const at::Tensor& first, const Tensors& others,
              bool symmetric = true)
      : context_(context), name_(name), symmetric_(symmetric), pause_(first.device(), !symmetric) {
    TORCH_CHECK_VALUE(aten::on_tpu(first) || !context.group.has_peers(), "tpu_dist: ", name,
                      " got a tensor on ", first.device(),
                      ". Move it to the tpu, or use a group "
                      "that was made with no backend named, which takes CPU tensors too");
    for (const at::Tensor& other : others) {
      TORCH_CHECK_VALUE(other.device() == first.device(), "tpu_dist: ", name, " got tensors on ",
                        first.device(), " and ", other.device(), ". Put them on one device");
      TORCH_CHECK_TYPE(other.scalar_type() == first.scalar_type(), "tpu_dist: ", name,
                       " needs tensors of one dtype, but got ", first.scalar_type(), " and ",
                       other.scalar_type());
    }
    context.group.deliver_previous();
    deliver_writes_to(first);
    for (const at::Tensor& other : others) deliver_writes_to(other);
  }

  // `detail` is all else that the ranks must agree on.
  OperationPtr start(const std::string& detail, Collective collective, at::Tensor input,
                     Destination destination) const {
    return context_.group.start({detail.empty() ? name_ : name_ + "(" + detail + ")", collective,
                                 std::move(input), std::move(destination), context_.timeout,
                                 symmetric_});
  }

  void check_list(const Tensors& tensors) const {
    TORCH_CHECK_VALUE(std::ssize(tensors) == context_.size(), "tpu_dist: ", name_,
                      " needs a tensor for each of the ", context_.size(), " ranks, but got ",
                      tensors.size());
  }
  void check_size(const at::Tensor& whole, const at::Tensor& part, int64_t parts) const {
    TORCH_CHECK_VALUE(whole.numel() == parts * part.numel(), "tpu_dist: ", name_, " needs ",
                      parts * part.numel(), " elements to go with a tensor of sizes ", part.sizes(),
                      " among ", context_.size(), " ranks, but got sizes ", whole.sizes());
  }
  std::string root(int64_t root) const {
    TORCH_CHECK_VALUE(root >= 0 && root < context_.size(), "tpu_dist: ", name_, " got the root ",
                      root, " in a group of ", context_.size(), " ranks");
    return concat("root ", context_.group.membership().ranks[root]);
  }

 private:
  const BareOps bare_;
  const Context context_;
  const std::string name_;
  const bool symmetric_;
  const RegionPause pause_;
};

void fill_from(const at::Tensor& output, const at::Tensor& result) {
  output.copy_(result.reshape(output.sizes()));
}

Destination into(const at::Tensor& output) {
  return {{output}, [output](const at::Tensor& result) { fill_from(output, result); }};
}

// A ReduceOp as one of a transport's, with ops before and after it. It follows NCCL.
struct Reducer {
  Reducer(const Op& op, const at::Tensor& tensor, int64_t ranks) : input(tensor) {
    constexpr std::array names{"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                               "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
    using enum Reduction;
    constexpr std::array reductions{sum, sum, product, min, max, bit_and, bit_or, bit_xor, sum};
    TORCH_CHECK_VALUE(op.op_ < names.size(), "tpu_dist: unknown ReduceOp");
    name = names[op.op_];
    reduction = reductions[op.op_];
    const std::optional<DType> dtype = aten::compute_dtype(tensor.scalar_type());
    const bool scales = op.op_ == Op::AVG || op.op_ == Op::PREMUL_SUM;
    TORCH_CHECK_TYPE(dtype && (!is_unsigned(*dtype) || dtype == u8) &&
                         (!is_complex(*dtype) || reduction == sum) &&
                         (!is_inexact(*dtype) || reduction < bit_and) &&
                         (dtype != pred || !scales) &&
                         (is_inexact(*dtype) || op.op_ != Op::PREMUL_SUM),
                     "tpu_dist: ReduceOp.", name, " is not defined for ", tensor.scalar_type(),
                     ". Convert the tensor first");
    if (is_complex(*dtype)) input = at::view_as_real(input.resolve_conj());
    if (is_float8(*dtype)) input = input.to(at::kFloat);
    if (dtype == pred) {
      input = input.to(at::kByte);
      if (reduction == sum) reduction = max;
    }
    if (op.op_ == Op::PREMUL_SUM) {
      const auto& factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
      input = factor.tensor_factor.defined()
                  ? (input * factor.tensor_factor.reshape({})).to(input.scalar_type())
                  : input * factor.double_factor;
    }
    // Dividing first keeps a sum of halves from overflowing.
    if (op.op_ == Op::AVG && is_inexact(*dtype)) input = input / ranks;
    if (op.op_ == Op::AVG && !is_inexact(*dtype)) divisor = ranks;
  }

  // Takes as much of the result as the output has room for.
  Destination into(const at::Tensor& output) const {
    const auto write = [output, divisor = divisor](const at::Tensor& result) {
      at::Tensor value = divisor == 1 ? result : at::div(result, divisor, "trunc");
      if (output.is_complex()) value = at::view_as_complex(value);
      if (value.numel() > output.numel()) value = value.narrow(0, 0, output.numel());
      fill_from(output, value);
    };
    return {{output}, write};
  }

  std::string name;
  Reduction reduction;
  at::Tensor input;
  int64_t divisor = 1;
};

bool same_sizes(const Tensors& tensors) {
  return std::ranges::all_of(
      tensors, [&](const at::Tensor& tensor) { return tensor.sizes() == tensors[0].sizes(); });
}

Dims lengths_of(const Tensors& tensors) {
  Dims lengths;
  for (const at::Tensor& tensor : tensors) lengths.push_back(tensor.numel());
  return lengths;
}

// XLA's collectives have parts of one size, so others travel flat, and padded to the longest.
at::Tensor padded(const Tensors& parts, int64_t length) {
  Tensors pieces;
  for (const at::Tensor& part : parts)
    pieces.insert(pieces.end(), {part.flatten(), part.new_zeros({length - part.numel()})});
  return at::cat(pieces);
}

Destination into_each(const Tensors& outputs) {
  const auto write = [outputs](const at::Tensor& result) {
    const Tensors parts = result.tensor_split(std::ssize(outputs));
    for (size_t i = 0; i < outputs.size(); ++i) {
      const int64_t length = outputs[i].numel();
      fill_from(outputs[i], parts[i].numel() == length ? parts[i] : parts[i].narrow(0, 0, length));
    }
  };
  return {outputs, write};
}

Dims joined_sizes(const at::Tensor& part, int64_t ranks) {
  return Collective{Kind::all_gather}.result_dims(at::atleast_1d(part).sizes().vec(), ranks);
}

Tensors split_rows(const at::Tensor& tensor, const Dims& rows, int64_t ranks) {
  TORCH_CHECK_VALUE(tensor.dim() > 0 && (!rows.empty() || tensor.size(0) % ranks == 0),
                    "tpu_dist: all_to_all cannot divide the first dimension of sizes ",
                    tensor.sizes(), " equally among ", ranks, " ranks. Pass the split sizes");
  return rows.empty() ? tensor.tensor_split(ranks) : tensor.split_with_sizes(rows);
}

void copy_to_self(const std::vector<Message>& messages, int64_t rank) {
  std::array<Tensors, 2> ends;
  for (const Message& message : messages) {
    if (message.peer == rank) ends[message.outgoing ? 0 : 1].push_back(message.tensor);
  }
  TORCH_CHECK_VALUE(ends[0].size() == ends[1].size(),
                    "tpu_dist: a rank can send to itself only in a batch_isend_irecv that has the "
                    "matching receive");
  for (size_t i = 0; i < ends[0].size(); ++i) ends[1][i].copy_(ends[0][i]);
}

}  // namespace

OperationPtr all_reduce(Context context, const at::Tensor& tensor, const Op& op) {
  const Preparation call(context, "all_reduce", tensor, {});
  const Reducer reducer(op, tensor, context.size());
  return call.start(reducer.name, {Kind::all_reduce, reducer.reduction}, reducer.input,
                    reducer.into(tensor));
}

OperationPtr reduce(Context context, const at::Tensor& tensor, const Op& op, int64_t root) {
  const Preparation call(context, "reduce", tensor, {}, /*symmetric=*/false);
  const Reducer reducer(op, tensor, context.size());
  return call.start(reducer.name + ", " + call.root(root), {Kind::all_reduce, reducer.reduction},
                    reducer.input, context.rank() == root ? reducer.into(tensor) : Destination());
}

OperationPtr broadcast(Context context, const at::Tensor& tensor, int64_t root) {
  const Preparation call(context, "broadcast", tensor, {});
  return call.start(call.root(root), {.kind = Kind::broadcast, .root = static_cast<int>(root)},
                    tensor, into(tensor));
}

OperationPtr all_gather(Context context, const at::Tensor& output, const at::Tensor& input) {
  const Preparation call(context, "all_gather", input, {output});
  call.check_size(output, input, context.size());
  return call.start("", {Kind::all_gather}, input, into(output));
}

OperationPtr all_gather(Context context, const Tensors& outputs, const at::Tensor& input) {
  const bool even = same_sizes(outputs);
  const Preparation call(context, "all_gather", input, outputs, even);
  call.check_list(outputs);
  call.check_size(outputs[context.rank()], input, 1);
  if (even)
    return call.start("", {Kind::all_gather}, input.reshape(outputs[0].sizes()),
                      into_each(outputs));
  const Dims lengths = lengths_of(outputs);
  return call.start("lengths " + to_string(lengths), {Kind::all_gather},
                    padded({input}, std::ranges::max(lengths)), into_each(outputs));
}

OperationPtr reduce_scatter(Context context, const at::Tensor& output, const at::Tensor& input,
                            const Op& op) {
  const Preparation call(context, "reduce_scatter", input, {output});
  call.check_size(input, output, context.size());
  const Reducer reducer(op, input.reshape(joined_sizes(output, context.size())), context.size());
  return call.start(reducer.name, {Kind::reduce_scatter, reducer.reduction}, reducer.input,
                    reducer.into(output));
}

OperationPtr reduce_scatter(Context context, const at::Tensor& output, const Tensors& inputs,
                            const Op& op) {
  const bool even = same_sizes(inputs);
  const Preparation call(context, "reduce_scatter", output, inputs, even);
  call.check_list(inputs);
  call.check_size(inputs[context.rank()], output, 1);
  if (even) return reduce_scatter(context, output, at::stack(inputs), op);
  const Dims lengths = lengths_of(inputs);
  const Reducer reducer(op, padded(inputs, std::ranges::max(lengths)), context.size());
  return call.start(reducer.name + ", lengths " + to_string(lengths),
                    {Kind::reduce_scatter, reducer.reduction}, reducer.input, reducer.into(output));
}

OperationPtr all_to_all(Context context, const at::Tensor& output, const at::Tensor& input,
                        const Dims& output_rows, const Dims& input_rows) {
  const Preparation call(context, "all_to_all", input, {output});
  // Equal sizes on this rank say nothing of the others', unless all have the same compiled graph.
  const auto are_even = [&](const Dims& rows) {
    return rows.empty() || (trace::context.capture != nullptr &&
                            rows == Dims(context.size(), input.size(0) / context.size()));
  };
  if (input.dim() == 0 || input.size(0) % context.size() != 0 || !are_even(output_rows) ||
      !are_even(input_rows)) {
    return all_to_all(context, split_rows(output, output_rows, context.size()),
                      split_rows(input, input_rows, context.size()));
  }
  call.check_size(output, input, 1);
  return call.start("", {Kind::all_to_all}, input, into(output));
}

OperationPtr all_to_all(Context context, const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(!inputs.empty(), "tpu_dist: all_to_all got no tensors");
  Tensors all = outputs;
  all.insert(all.end(), inputs.begin(), inputs.end());
  const Preparation call(context, "all_to_all", inputs[0], all, /*symmetric=*/false);
  call.check_list(outputs);
  call.check_list(inputs);

  // No rank knows all the lengths, so each tells every other what it sends there, and its longest.
  // That goes from host to host, so that neither waits for its chip.
  int64_t longest = std::ranges::max(lengths_of(all));
  if (context.group.has_peers()) {
    Dims mine;
    for (const at::Tensor& input : inputs) mine.insert(mine.end(), {input.numel(), longest});
    const at::Tensor ours = at::tensor(mine, at::TensorOptions(at::kCPU).dtype(at::kLong));
    const at::Tensor theirs = at::empty_like(ours);
    call.start("the split sizes", {Kind::all_to_all}, ours, into(theirs))->deliver();
    const int64_t* told = theirs.const_data_ptr<int64_t>();
    const Dims& ranks = context.group.membership().ranks;
    for (int64_t i = 0; i < context.size(); ++i) {
      if (told[2 * i] != outputs[i].numel()) {
        context.group.fail(concat(
            "tpu_dist: in all_to_all, collective #", context.group.sequence_number(), " of group ",
            context.group.membership().group, ", rank ", ranks[i], " sends ", told[2 * i],
            " elements to rank ", ranks[context.rank()], ", which expects ", outputs[i].numel()));
      }
      longest = std::max(longest, told[2 * i + 1]);
    }
  }
  return call.start("", {Kind::all_to_all}, padded(inputs, longest), into_each(outputs));
}

OperationPtr gather(Context context, const Tensors& outputs, const at::Tensor& input,
                    int64_t root) {
  const Preparation call(context, "gather", input, outputs, /*symmetric=*/false);
  const bool is_root = context.rank() == root;
  if (is_root) call.check_list(outputs);
  for (const at::Tensor& output : outputs) call.check_size(output, input, 1);
  return call.start(call.root(root), {Kind::all_gather}, input,
                    is_root ? into_each(outputs) : Destination());
}

OperationPtr scatter(Context context, const at::Tensor& output, const Tensors& inputs,
                     int64_t root) {
  const Preparation call(context, "scatter", output, inputs, /*symmetric=*/false);
  const bool is_root = context.rank() == root;
  if (is_root) call.check_list(inputs);
  for (const at::Tensor& input : inputs) call.check_size(input, output, 1);
  const int64_t length = output.numel();
  const auto write = [=](const at::Tensor& result) {
    fill_from(output, result.narrow(0, root * length, length));
  };
  return call.start(call.root(root), {Kind::all_to_all},
                    is_root ? padded(inputs, length) : output.new_zeros({context.size() * length}),
                    {{output}, write});
}

std::vector<OperationPtr> transfer(Context context, std::vector<Message> messages) {
  const BareOps bare;
  const auto rank = static_cast<int>(context.rank());
  for (const Message& message : messages) {
    TORCH_CHECK_VALUE(message.peer >= 0 && message.peer < context.size(),
                      "tpu_dist: there is no rank ", message.peer, " in a group of ",
                      context.size());
    if (message.outgoing) deliver_writes_to(message.tensor);
  }
  if (messages.empty()) return {};
  const RegionPause pause(messages[0].tensor.device());
  copy_to_self(messages, rank);
  std::vector<OperationPtr> operations;
  for (const auto& [tensor, peer, tag, outgoing] : messages) {
    if (peer == rank) continue;
    const auto receive = [to = tensor](const at::Tensor& result) {
      to.copy_(result.view(to.sizes()));
    };
    const bool receives = !outgoing && context.group.has_peers();
    operations.push_back(
        context.group.transfer(outgoing ? rank : peer, outgoing ? peer : rank,
                               {concat("send/recv(tag ", tag, ")"),
                                {Collective::Kind::transfer},
                                tensor,
                                receives ? Destination{{tensor}, receive} : Destination(),
                                context.timeout,
                                /*symmetric=*/false}));
  }
  return operations;
}

}  // namespace systole::distributed
