// Spares the copy of a large file that a job opens for writing but only reads, as numpy.memmap does by default.
#pragma once

#include <set>

#include "harness/isolation/mailbox.h"
#include "harness/isolation/view.h"

namespace gradparity::isolation {

// The job gets the real file, opened read-only. If it does write to it, the launcher is told, and starts the job again
// with that file copied.
class LargeFiles {
 public:
  explicit LargeFiles(const Mailbox& mailbox) : mailbox_(mailbox), known_(mailbox.read_list(Message::copy_at_once)) {}

  // Whether a real file is small enough to copy on the mere chance that it will change. A true answer counts against
  // the allowance for such copies.
  bool may_copy(const Node& file);

  // Whether to give the job the real file, read-only, where it asks to read and write.
  bool lend(const Node& file);

  bool any_lent() const { return !lent_.empty(); }
  bool is_lent(const std::string& real) const { return lent_.contains(real); }

  // The job writes to this file, or tries to.
  void on_write(const std::string& real) const;

 private:
  const Mailbox& mailbox_;
  Strings known_;  // to be changed, from earlier starts
  std::set<std::string> lent_;
  off_t allowance_ = 32 << 20;
};

}  // namespace gradparity::isolation
