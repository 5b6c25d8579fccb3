// Sends and receives.
#include "aten/device/common.h"
#include "distributed/operations.h"

namespace systole::distributed {
namespace {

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

std::vector<OperationPtr> transfer(Context context, std::vector<Message> messages) {
  const BareOps bare;
  const auto rank = static_cast<int>(context.rank());
  for (const Message& message : messages) {
    TORCH_CHECK_VALUE(message.peer >= 0 && message.peer < context.size(),
                      "tpu_dist: there is no rank ", message.peer, " in a group of ",
                      context.size());
    if (message.outgoing) deliver_writes_to(message.tensor);
    cut_if_in_spmd_region(message.tensor.device());
  }
  copy_to_self(messages, rank);
  // A chip does one transfer at a time, so all ranks put theirs in one order: by the pair, and
  // within it the lower rank's first.
  std::ranges::stable_sort(messages, {}, [&](const Message& message) {
    return std::pair(message.peer, message.outgoing ? rank : message.peer);
  });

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
