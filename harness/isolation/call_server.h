// Takes a job's system calls from the preloaded library, where ptrace is forbidden.
#pragma once

#include "harness/isolation/call_handler.h"

namespace gradparity::isolation {

class CallServer {
 public:
  explicit CallServer(CallHandler& handler);

  const std::string& name() const { return name_; }
  int descriptor() const { return listener_; }

  // Answers one call. The descriptor must be readable.
  void serve() const;

 private:
  CallHandler& handler_;
  std::string name_;
  Descriptor listener_;
};

}  // namespace gradparity::isolation
