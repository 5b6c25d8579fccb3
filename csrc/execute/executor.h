#pragma once

#include "compile/compiler.h"
#include "execute/memory.h"

namespace systole::execute {

using namespace trace;

// All that the devices ask of the plugin. It is the one seam at which a dry run steps in.
class Executor {
 public:
  Executor(const pjrt::Client& client, const target::Target& runs_on, compile::Compiler& compiler)
      : client(client), runs_on(runs_on), compiler_(compiler) {}
  virtual ~Executor() = default;

  virtual std::string kind(PJRT_Device* device) const { return client.kind(device); }
  // In bytes.
  virtual int64_t capacity(PJRT_Device* device) const;

  // Throws if XLA does not accept them.
  virtual void check_options(const pjrt::Options& options) const;
  // Returns at once, and sets `program->compiled` later.
  virtual void compile(compile::ProgramPtr program, const Tape& tape, compile::Source source,
                       pjrt::Options options);
  // Fills `results` with the tape's outputs and then, if there is one, the status of its checks.
  // The arguments at the positions `kept` are copied where the program would take them over.
  virtual pjrt::Event launch(const compile::Program& program, const Tape& tape, PJRT_Device* device,
                             std::span<PJRT_Buffer* const> arguments,
                             std::span<PJRT_Buffer*> results, const Dims& kept) const;
  virtual pjrt::Buffer upload(PJRT_Device* device, const Type& type, const void* data) const {
    return client.upload(device, type, data);
  }
  // Called before each download, with no lock held. Returns whether it has answered in its place.
  virtual bool answer_read(const Array& /*array*/, void* /*destination*/) { return false; }

  // Whether launches compute their results, and whether an upload of this type keeps its elements.
  virtual bool computes() const { return true; }
  virtual bool keeps_upload(const Type& /*type*/) const { return true; }
  bool has_elements(const Array& array) const {
    return keeps_upload(*array.type) && (computes() || !array.launch);
  }

  const pjrt::Client& client;
  const target::Target& runs_on;

 private:
  compile::Compiler& compiler_;
};

// What all parts of one device work with. None of it needs the device's lock.
struct DeviceResources {
  const int index;
  PJRT_Device* const handle;
  Executor& executor;
  MemoryLedger memory{executor.capacity(handle)};
};

}  // namespace systole::execute
