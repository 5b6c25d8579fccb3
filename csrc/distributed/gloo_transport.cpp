// Collectives through the host. Gloo's own abort the process when ranks disagree on a size, so
// these are made of its sends and receives, with a tag that only matching calls share. Calls that
// differ then wait, as they would on a TPU, and the same watchdog explains them.
#include <c10/core/InferenceMode.h>

#include <thread>

#include "aten/device/storage.h"
#include "base/cache_key.h"
#include "distributed/transport.h"
#include "trace/relay.h"

namespace systole::distributed {
namespace {

using Gloo = c10::intrusive_ptr<c10d::Backend>;
using Kind = Collective::Kind;
using Tensors = std::vector<at::Tensor>;

// Up to this, one round in which everyone gets everything is faster than two lean ones.
constexpr size_t kMostBytesInOneRound = 64 << 10;
// The watchdog keeps the time.
constexpr Duration kForever = std::chrono::years(1);

void combine(Reduction reduction, const at::Tensor& result, const at::Tensor& a,
             const at::Tensor& b) {
  using Function = at::Tensor& (*)(at::Tensor&, const at::Tensor&, const at::Tensor&);
  constexpr std::array<Function, 7> functions{
      [](at::Tensor& to, const at::Tensor& x, const at::Tensor& y) -> at::Tensor& {
        return at::add_out(to, x, y);
      },
      at::mul_out,
      at::minimum_out,
      at::maximum_out,
      at::bitwise_and_out,
      at::bitwise_or_out,
      at::bitwise_xor_out};
  at::Tensor out = result;
  functions[static_cast<size_t>(reduction)](out, a, b);
}

// What a rank tells another along with each collective.
struct Note {
  // The number of its last send to that rank.
  int64_t last_send = 0;
  // Of its input.
  int64_t failure_code = 0;
};

Tensors as_tensors(std::vector<Note>& notes) {
  Tensors tensors;
  for (Note& note : notes) tensors.push_back(at::from_blob(&note, {sizeof note}, at::kByte));
  return tensors;
}

// One collective, on a thread of its own. Its tensors are flat, and lists of them go by member.
struct HostTask {
  Gloo gloo;
  // The members' ranks in the Gloo group, and this one's position among them.
  Dims peers;
  int64_t self;
  uint64_t tag;
  std::vector<Note> told, heard;
  std::vector<c10::intrusive_ptr<c10d::Work>> works;

  int64_t size() const { return std::ssize(peers); }

  // Skips what is undefined or empty, and this rank itself.
  void post(const Tensors& sends, const Tensors& receives) {
    const auto round = static_cast<int>(tag++ * 0x9e3779b97f4a7c15 >> 33);
    for (const Tensors* tensors : {&receives, &sends}) {
      for (int64_t i = 0; i < size(); ++i) {
        if (i == self || (*tensors)[i].numel() == 0) continue;
        Tensors one{(*tensors)[i]};
        const auto peer = static_cast<int>(peers[i]);
        works.push_back(tensors == &sends ? gloo->send(one, peer, round)
                                          : gloo->recv(one, peer, round));
      }
    }
  }

  // Also waits for what was posted before.
  void exchange(const Tensors& sends, const Tensors& receives) {
    post(sends, receives);
    for (const auto& work : std::exchange(works, {})) work->wait(kForever);
  }

  void reduce(Reduction reduction, const Tensors& sends, const at::Tensor& result) {
    Tensors parts;
    for (int64_t i = 0; i < size(); ++i) {
      // The first to be combined can arrive in the result.
      parts.push_back(i == self                  ? sends[i]
                      : i == (self == 0 ? 1 : 0) ? result
                                                 : at::empty_like(result));
    }
    exchange(sends, parts);
    // In one order on all ranks, so that they round alike.
    for (int64_t i = 1; i < size(); ++i)
      combine(reduction, result, i == 1 ? parts[0] : result, parts[i]);
  }

  void run(const Collective& collective, const at::Tensor& input, const at::Tensor& result) {
    const Tensors everyone(size(), input), nobody(size());
    // The notes travel beside the first round, and so cost none of their own.
    heard = told;
    post(as_tensors(told), as_tensors(heard));
    if (collective.kind == Kind::all_reduce) {
      if (size() == 2 || input.nbytes() <= kMostBytesInOneRound)
        return reduce(collective.reduction, everyone, result);
      const Tensors shares = result.tensor_split(size());
      reduce(collective.reduction, input.tensor_split(size()), shares[self]);
      exchange(Tensors(size(), shares[self]), shares);
    } else if (collective.kind == Kind::reduce_scatter) {
      reduce(collective.reduction, input.tensor_split(size()), result);
    } else if (collective.kind == Kind::all_gather || collective.kind == Kind::all_to_all) {
      const Tensors parts = result.tensor_split(size());
      const Tensors sends =
          collective.kind == Kind::all_gather ? everyone : input.tensor_split(size());
      parts[self].copy_(sends[self]);
      exchange(sends, parts);
    } else if (self == collective.root) {
      result.copy_(input);
      exchange(everyone, nobody);
    } else {
      Tensors from_root = nobody;
      from_root[collective.root] = result;
      exchange(nobody, from_root);
    }
  }
};

// Nothing can fuse with a collective here, but a broken promise should show before it gets to a
// TPU.
uint64_t fingerprint_of_pending_ops(const at::Tensor& input) {
  const aten::DeviceLock lock(aten::owner_of(input));
  CacheKey key;
  lock.recorder().tape().add_nodes_to(key);
  return KeyHash()(key.view()) | 2;
}

// The first sentence of an error of Gloo's, without the place in its source.
std::string gist(std::string_view text) {
  if (text.starts_with('[') && text.find("] ") != std::string_view::npos)
    text.remove_prefix(text.find("] ") + 2);
  return std::string(text.substr(0, std::min(text.find(". "), text.find('\n'))));
}

void take_notes(CollectiveCall& call, const std::vector<Note>& notes) {
  for (size_t i = 0; i < notes.size(); ++i) {
    call.failure_code = std::max(call.failure_code, static_cast<int32_t>(notes[i].failure_code));
    if (notes[i].last_send > 0 && !call.channel->is_for_sends)
      call.earlier_sends[call.channel->members[i]] = notes[i].last_send;
  }
}

// Waits for the tensor's value. Unlike a read, this neither raises its failures nor counts as their
// report.
trace::Failures failures_of(const at::Tensor& tensor) {
  const aten::Place place(tensor);
  execute::Device& device = *place.allocation.device;
  const trace::ArrayPtr array = [&] {
    aten::Recording recording(device);
    return aten::array_of(recording, tensor);
  }();
  aten::DeviceLock lock(device);
  lock.wait_for_elements(*array, trace::Cut::collective);
  if (!lock.failures().has_failed(*array)) return {};
  return array->errors->failures_in(aten::view_span_of(tensor, place, *array->type));
}

// A value on its way out. Later ops may overwrite its tensor, and nothing waits for it to be
// computed but the thread that sends it.
class Outgoing {
 public:
  explicit Outgoing(const at::Tensor& tensor) : device_(aten::owner_of(tensor)) {
    const trace::ArrayPtr value = value_of(tensor);
    device_.flush(trace::Cut::collective);
    const aten::DeviceLock lock(device_);
    array_.emplace(value);
  }
  ~Outgoing() {
    const aten::DeviceLock lock(device_);
    array_.reset();
  }
  Outgoing(const Outgoing&) = delete;
  Outgoing& operator=(const Outgoing&) = delete;

  // Returns its failures, in which case `data` is left as it is.
  trace::Failures fetch(const at::Tensor& data) const {
    trace::Array& array = *array_->get();
    {
      aten::DeviceLock lock(device_);
      lock.wait_for_elements(array, trace::Cut::collective);
      if (lock.failures().has_failed(array)) return array.errors->failures_in({});
    }
    device_.download(array_->get(), {data.data_ptr(), std::make_shared<at::Tensor>(data)});
    return {};
  }

 private:
  execute::Device& device_;
  std::optional<trace::QueuedArray> array_;
};

class ThroughHost final : public Transport {
 public:
  ThroughHost(Membership membership, Gloo gloo, Dims gloo_ranks)
      : membership_(std::move(membership)),
        gloo_(std::move(gloo)),
        gloo_ranks_(std::move(gloo_ranks)) {}

  at::Tensor start(const CollectiveCallPtr& call, const Collective& collective,
                   const at::Tensor& input, bool fuse) override {
    const Dims& members = call->channel->members;
    call->arrival.fingerprint = fuse ? fingerprint_of_pending_ops(input) : 1;
    // On all ranks, and not only where the input is needed, or the next fingerprints would differ.
    if (fuse) aten::owner_of(input).flush(trace::Cut::collective);
    HostTask task{gloo_, {}, membership_.position_in(*call->channel), call->arrival.hash()};
    for (int64_t member : members)
      task.peers.push_back(std::ranges::find(gloo_ranks_, member) - gloo_ranks_.begin());

    const at::TensorOptions host = input.options().device(at::kCPU);
    const at::Tensor data = at::empty(input.sizes(), host);
    std::unique_ptr<Outgoing> outgoing;
    if (collective.kind == Kind::transfer && task.self == collective.root && aten::on_tpu(input)) {
      outgoing = std::make_unique<Outgoing>(input);
    } else if (collective.needs_input_of(task.self)) {
      if (aten::on_tpu(input)) call->input_failures = failures_of(input);
      if (call->input_failures.empty()) data.copy_(input);
    }
    task.told = notes_for(*call);
    const at::Tensor result =
        outgoing ? data : at::empty(collective.result_dims(input.sizes().vec(), task.size()), host);

    membership_.watchdog->watch(call);
    std::thread([task = std::move(task), call, collective, data = data.view(-1),
                 result = result.view(-1), watchdog = membership_.watchdog,
                 outgoing = std::move(outgoing), rank = membership_.world_rank()]() mutable {
      try {
        const c10::InferenceMode any_tensor_may_be_written;
        if (outgoing) call->input_failures = std::exchange(outgoing, nullptr)->fetch(data);
        if (!call->input_failures.empty()) data.zero_();
        for (Note& note : task.told)
          note.failure_code = trace::sent_by(trace::code_of(call->input_failures), rank);
        task.run(collective, data, result);
        take_notes(*call, task.heard);
        // The process may end once the call is done, and this thread must not be what closes Gloo.
        task.gloo.reset();
        watchdog->finish(call);
      } catch (const std::exception& error) {
        task.works.clear();
        task.gloo.release();  // NOLINT(bugprone-unused-return-value): for the same reason.
        const bool is_ours = dynamic_cast<const Error*>(&error) != nullptr;
        watchdog->suspect(call, is_ours ? error.what() : "Gloo reports: " + gist(error.what()));
      }
    }).detach();
    return result;
  }

  void barrier(const CollectiveCallPtr& call) override {
    start(call, {Kind::all_gather}, at::zeros({1}, at::TensorOptions(at::kCPU).dtype(at::kByte)),
          false);
  }

 private:
  std::vector<Note> notes_for(const CollectiveCall& call) {
    const Dims& members = call.channel->members;
    const std::lock_guard lock(mutex_);
    if (call.channel->is_for_sends && members[0] == membership_.world_rank())
      last_sends_[members[1]] = call.arrival.sequence;
    std::vector<Note> notes;
    for (int64_t member : members) notes.push_back({last_sends_[member]});
    return notes;
  }

  const Membership membership_;
  const Gloo gloo_;
  const Dims gloo_ranks_;
  std::mutex mutex_;
  // By rank in the world.
  std::map<int64_t, int64_t> last_sends_;
};

}  // namespace

std::unique_ptr<Transport> gloo_transport(const Membership& membership, Gloo gloo,
                                          Dims gloo_ranks) {
  return std::make_unique<ThroughHost>(membership, std::move(gloo), std::move(gloo_ranks));
}

}  // namespace systole::distributed
