// The seam to libgradparity_nccl.so, which alone links CUDA and NCCL, so that the program starts where they are
// missing.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "harness/comm/transport.h"

namespace gradparity::comm::nccl {

using UniqueId = std::array<std::byte, 128>;

// One NCCL communicator. No call blocks: each starts its work, and `idle` is polled until that is done. Errors,
// asynchronous ones included, are thrown as std::runtime_error. Destroying it aborts whatever is under way.
class DeviceGroup {
 public:
  virtual ~DeviceGroup() = default;
  virtual void start(const Operation& operation) = 0;  // after earlier work on the operation's stream
  virtual bool idle() = 0;
  virtual void start_exchange(const Exchange& exchange) = 0;
};

class Plugin {
 public:
  virtual ~Plugin() = default;
  virtual std::string version() const = 0;
  virtual int count_devices() const = 0;  // throws what is missing, if none can be used
  virtual void use_device(int index) const = 0;
  virtual UniqueId new_id() const = 0;
  virtual std::unique_ptr<DeviceGroup> connect(const UniqueId& id, int ranks, int index) const = 0;
  virtual void copy(const Buffer& from, const Buffer& to, void* stream) const = 0;
};

// The number changes with these classes, so that a plug-in from another build is refused.
extern "C" const Plugin* gradparity_nccl_plugin_3();

}  // namespace gradparity::comm::nccl
