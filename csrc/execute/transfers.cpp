#include "execute/transfers.h"

#include <cstring>

namespace systole::execute {

using observe::Direction;

Error in_download(const Error& error) {
  return {error.kind(), concat(error.what(), " (on tpu, in a copy to the host)")};
}

pjrt::CompletionPtr Download::start(Lock& lock, const Array& array, bool waits_for_approval) {
  const pjrt::BufferPtr buffer = array.buffer;
  if (array.stored() != *array.type) padding_ = array.held;
  const bool is_staged =
      padding_ || (waits_for_approval && array.errors && !array.errors->passed());
  const Type& stored = padding_ ? padding_->stored : *array.type;
  const Unlocked unlocked(lock);
  if (is_staged) staged_.resize(stored.bytes());
  try {
    return buffer->download(stored, is_staged ? staged_.data() : destination_.data)
        .follow([self = shared_from_this(), waits_for_approval](bool has_arrived) {
          if (has_arrived && !waits_for_approval) self->deliver();
        });
  } catch (const Error& error) {
    return pjrt::failed(error);
  }
}

void Download::deliver() const {
  if (padding_) {
    padding::unpad(*padding_, staged_.data(), static_cast<std::byte*>(destination_.data));
  } else if (!staged_.empty()) {
    std::memcpy(destination_.data, staged_.data(), staged_.size());
  }
}

void Transfers::report(Direction direction, int64_t bytes, observe::Time called,
                       pjrt::CompletionPtr done, ArrayPtr array) const {
  notify(&observe::Listener::transferred,
         observe::Transferred{direction, device_.index, bytes, called, std::move(done),
                              std::move(array), device_.memory.allocated()});
}

// The work that is queued or in flight may be all that holds the memory.
pjrt::Upload Transfers::retrying(Lock& lock, const std::function<pjrt::Upload()>& start) {
  for (bool has_drained = false;; has_drained = true) {
    try {
      const Unlocked unlocked(lock);
      return start();
    } catch (const Error& error) {
      if (has_drained || error.kind() != ErrorKind::out_of_memory)
        throw device_.memory.with_figures(error);
    }
    scheduler_.drain(lock);
    launches_.wait(lock, launches_.latest());
  }
}

void Transfers::arrive(const ArrayPtr& array, pjrt::Upload upload, JobId job, ThreadId thread,
                       std::span<const std::byte> lent) {
  array->buffer = std::move(upload.buffer);
  array->launch = {};
  array->arrival = nullptr;
  if (upload.done->is_set() && !upload.done->error) return;
  array->arrival = std::make_shared<Arrival>(upload.done, thread);
  add({job, thread, std::move(upload.done), lent, array->arrival});
}

void Transfers::upload(Lock& lock, const ArrayPtr& array, const void* data,
                       const std::shared_ptr<const void>& lender) {
  const observe::Time called = observe::now();
  const Type& type = *array->type;
  const pjrt::Upload upload =
      retrying(lock, [&] { return device_.executor.upload(device_.handle, type, data, lender); });
  if (upload.done->has_failed()) throw device_.memory.with_figures(*upload.done->error);
  arrive(array, upload, queue_.new_id(), context.thread,
         {static_cast<const std::byte*>(data), lender ? static_cast<size_t>(type.bytes()) : 0});
  report(Direction::upload, type.bytes(), called, upload.done, array);
}

void Transfers::copy(Lock& lock, const ArrayPtr& array, const pjrt::Buffer& buffer) {
  const observe::Time called = observe::now();
  const pjrt::Upload upload = retrying(lock, [&] {
    const auto copied = std::make_shared<pjrt::Buffer>(buffer.copy_to(device_.handle));
    return pjrt::Upload{copied, copied->ready_event().follow()};
  });
  arrive(array, upload, queue_.new_id(), context.thread);
  report(Direction::between_devices, array->type->bytes(), called, upload.done, array);
}

void Transfers::queue_upload(const ArrayPtr& array, const Bytes& elements,
                             const padding::LayoutPtr& layout) {
  const auto run = [=, this, array = QueuedArray(array), thread = context.thread](Lock& lock) {
    const Executor& executor = device_.executor;
    const observe::Time called = observe::now();
    const Type& type = layout ? layout->stored : *array->type;
    const bool is_new = !array->buffer;
    if (is_new || executor.has_elements(*array.get())) {
      const pjrt::Upload upload = [&] {
        const Unlocked unlocked(lock);
        if (!layout) return executor.upload(device_.handle, type, elements->data(), elements);
        const auto padded = std::make_shared<std::vector<std::byte>>(type.bytes());
        padding::pad(*layout, elements->data(), padded->data());
        return executor.client.upload(device_.handle, type, padded->data(), padded);
      }();
      arrive(array.get(), upload, queue_.jobs().front().id, thread);
      report(Direction::upload, type.bytes(), called, upload.done, is_new ? array.get() : nullptr);
    }
    array->held = layout;
  };
  const auto fail = [=, this, array = QueuedArray(array),
                     thread = context.thread](const Error& error) {
    Arrival failed{pjrt::failed(error), thread};
    array->errors = failures_.errors_of(failed);
    array->buffer = nullptr;
    array->held = layout;
  };
  array->job = queue_.add({run, fail}, std::ssize(*elements));
}

void Transfers::queue_download(const ArrayPtr& array, HostMemory destination) {
  const std::span host(static_cast<const std::byte*>(destination.data), array->type->bytes());
  const auto download = std::make_shared<Download>(std::move(destination));
  const auto done = std::make_shared<pjrt::Completion>();
  const auto source = std::make_shared<Array>(array->type);
  const auto run = [=, this, array = QueuedArray(array)](Lock& lock) {
    const observe::Time called = observe::now();
    failures_.apply_to(*array.get());
    std::tie(source->launch, source->arrival, source->errors) =
        std::tie(array->launch, array->arrival, array->errors);
    if (!array->buffer) return done->set();
    const pjrt::CompletionPtr copied = download->start(lock, *array.get(), false);
    copied->on_set([done, copied] {
      done->error = copied->error;
      done->set();
    });
    report(Direction::download, array->type->bytes(), called, done);
  };
  const auto fail = [done](const Error& error) {
    done->error = error;
    done->set();
  };
  add({queue_.add({run, fail}, std::ssize(host)), context.thread, done, host, nullptr, source});
}

bool Transfers::queue_round_trip(const ArrayPtr& array, const padding::LayoutPtr& layout) {
  if (!device_.executor.runs_ahead()) return false;
  const auto elements = std::make_shared<std::vector<std::byte>>(array->type->bytes());
  const auto run = [=, this, array = QueuedArray(array)](Lock& lock) {
    const observe::Time called = observe::now();
    failures_.apply_to(*array.get());
    if (!array->buffer) return;
    const auto download = std::make_shared<Download>(HostMemory{elements->data(), elements});
    const pjrt::CompletionPtr done = download->start(lock, *array.get(), false);
    report(Direction::download, array->type->bytes(), called, done);
    const auto doorbell = std::make_shared<Doorbell>();
    done->on_set([doorbell] { doorbell->ring(); });
    {
      const Unlocked unlocked(lock);
      doorbell->wait();
    }
    failures_.apply_to(*array.get());
    if (done->error) throw in_download(*done->error);
  };
  const auto fail = [this, array = QueuedArray(array),
                     thread = context.thread](const Error& error) {
    array->errors = failed_with(failures_.add(error, thread));
  };
  queue_.add({run, fail}, std::ssize(*elements));
  queue_upload(array, elements, layout);
  return true;
}

void Transfers::add(Pending pending) {
  if (pending_.size() >= next_sweep_) {
    launches_.retire_finished();
    std::erase_if(pending_, [&](const Pending& old) {
      return has_finished(old) && failures_of(old).empty();
    });
    next_sweep_ = 2 * pending_.size() + 16;
  }
  pending_.push_back(std::move(pending));
}

bool Transfers::has_finished(const Pending& pending) const {
  if (!pending.done->is_set()) return false;
  const Array* source = pending.source.get();
  return source == nullptr || (!launches_.is_in_flight(source->launch) &&
                               (!source->arrival || source->arrival->done->is_set()));
}

// Of one that has finished. That of a copy to the device only goes to the log: its array raises it.
Failures Transfers::failures_of(const Pending& pending) {
  if (pending.arrival) {
    failures_.errors_of(*pending.arrival);
    return {};
  }
  Array& source = *pending.source;
  if (!failures_.has_failed(source) && pending.done->error)
    source.errors = failed_with(failures_.add(in_download(*pending.done->error), pending.thread));
  return source.errors ? source.errors->failures : Failures();
}

bool Transfers::have_finished(const Filter& filter) {
  return std::ranges::all_of(
      pending_, [&](const Pending& pending) { return !filter(pending) || has_finished(pending); });
}

void Transfers::finish(Lock& lock, const Filter& filter) {
  std::vector<Pending> chosen;
  std::ranges::copy_if(pending_, std::back_inserter(chosen), filter);
  if (chosen.empty()) return;
  for (const Pending& pending : chosen) {
    if (pending.source) scheduler_.wait_for(lock, pending.job);
    waits_.wait(lock, *pending.done);
    if (!pending.source) continue;
    launches_.wait(lock, pending.source->launch);
    if (pending.source->arrival) waits_.wait(lock, *pending.source->arrival->done);
  }
  Failures found;
  for (Pending& pending : std::exchange(pending_, {})) {
    if (filter(pending) && has_finished(pending) &&
        std::ranges::count(pending.told, context.thread) == 0) {
      const Failures failures = failures_of(pending);
      found.insert(found.end(), failures.begin(), failures.end());
      if (failures.empty() || pending.thread == context.thread) continue;
      pending.told.push_back(context.thread);
    }
    pending_.push_back(std::move(pending));
  }
  raise_failures(found);
}

void Transfers::hold_until_idle(JobId job, const std::shared_ptr<void>& token) const {
  for (const Pending& pending : pending_) {
    if (pending.job <= job && (pending.arrival || queue_.is_past(pending.job)))
      pending.done->on_set([token] {});
  }
}

}  // namespace systole::execute
