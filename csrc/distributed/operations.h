#pragma once

#include "distributed/group.h"

// c10d's collectives on tensors, each made of the few that a transport has.
namespace systole::distributed {

// A call's setting. Ranks here are positions in the group.
struct Context {
  Group& group;
  Duration timeout;

  int64_t size() const { return std::ssize(group.membership().ranks); }
  int64_t rank() const { return group.membership().position; }
};

OperationPtr all_reduce(Context context, const at::Tensor& tensor, const c10d::ReduceOp& op);
OperationPtr reduce(Context context, const at::Tensor& tensor, const c10d::ReduceOp& op,
                    int64_t root);
OperationPtr broadcast(Context context, const at::Tensor& tensor, int64_t root);

// Lists have a tensor for each rank, and these may differ in size. The other forms take the parts
// joined or stacked along the first dimension.
OperationPtr all_gather(Context context, const at::Tensor& output, const at::Tensor& input);
OperationPtr all_gather(Context context, const Tensors& outputs, const at::Tensor& input);
OperationPtr reduce_scatter(Context context, const at::Tensor& output, const at::Tensor& input,
                            const c10d::ReduceOp& op);
OperationPtr reduce_scatter(Context context, const at::Tensor& output, const Tensors& inputs,
                            const c10d::ReduceOp& op);
OperationPtr all_to_all(Context context, const at::Tensor& output, const at::Tensor& input,
                        const Dims& output_rows, const Dims& input_rows);
OperationPtr all_to_all(Context context, const Tensors& outputs, const Tensors& inputs);
// Only the root has the list.
OperationPtr gather(Context context, const Tensors& outputs, const at::Tensor& input, int64_t root);
OperationPtr scatter(Context context, const at::Tensor& output, const Tensors& inputs,
                     int64_t root);

// This rank's end of a send.
struct Message {
  at::Tensor tensor;
  int peer, tag;
  bool outgoing;
};
// Their order does not matter, except among those from one rank to another.
std::vector<OperationPtr> transfer(Context context, std::vector<Message> messages);

}  // namespace systole::distributed
