#pragma once

#include <optional>

#include "pjrt/handles.h"
#include "pjrt/options.h"

namespace systole::pjrt {

// A device's place in its slice.
struct Chip {
  int id;
  // Empty where the plugin has no grid.
  Dims coordinates;
};

// Lives until the process ends, since buffers may outlive any owner that it could have.
class Client {
 public:
  Client(const Plugin& plugin, const Options& options);

  const Plugin& plugin() const { return plugin_; }
  std::string platform() const;
  std::string version() const;
  std::span<PJRT_Device* const> devices() const;
  std::string kind(PJRT_Device* device) const;
  Chip chip(PJRT_Device* device) const;
  // In bytes. Nothing where the plugin keeps no count.
  std::optional<int64_t> memory_limit(PJRT_Device* device) const;

  // `data` is dense and row-major, and is the caller's again on return.
  Buffer upload(PJRT_Device* device, const Type& type, const void* data) const;
  LoadedExecutable compile(std::string stablehlo, const Options& overrides) const;
  LoadedExecutable deserialize(const std::string& bytes) const;

 private:
  const Plugin& plugin_;
  PJRT_Client* client_;
};

// A set of chips that can be compiled for without being there, such as "v6e:2x2".
class Topology : public Handle<PJRT_TopologyDescription> {
 public:
  // `host_bounds` is how the chips of one host lie, if not as usual.
  Topology(const Plugin& plugin, const std::string& name, const Options& options,
           const Dims& host_bounds);
  std::span<PJRT_DeviceDescription* const> devices() const;
  std::vector<Chip> chips() const;
  // These two describe each of its devices.
  std::string kind() const;
  Options attributes() const;
  Executable compile(std::string stablehlo, const Options& overrides) const;
};

}  // namespace systole::pjrt
