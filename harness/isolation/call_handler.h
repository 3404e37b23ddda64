// Turns a job's system calls into calls on its view.
#pragma once

#include "harness/isolation/call_table.h"
#include "harness/isolation/large_files.h"
#include "harness/isolation/listings.h"
#include "harness/isolation/view_editor.h"

namespace gradparity::isolation {

// The one place that decides what a call does, whether the Tracer or the CallServer has caught it.
class CallHandler {
 public:
  CallHandler(const View& view, const Mailbox& mailbox)
      : view_(view), editor_(view), mailbox_(mailbox), large_files_(mailbox), listings_(view) {}

  // What to do in place of `call`.
  Call handle(Caller& caller, Call call);

  // The thread has touched memory that it may not.
  void on_fault(const Caller& caller, Address address) const;

  void forget(pid_t process) { listings_.forget(process); }

 private:
  class Handling;

  const View& view_;
  ViewEditor editor_;
  const Mailbox& mailbox_;
  LargeFiles large_files_;
  Listings listings_;
};

}  // namespace gradparity::isolation
