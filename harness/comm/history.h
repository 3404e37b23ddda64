// The order of every rank's calls, from which the odd rank of a mismatch is found.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/comm/transport.h"
#include "harness/comm/world.h"

namespace gradparity::comm {

// A rank that skips a call may pair its next calls with the wrong ones, and block ranks in other groups, before
// anything shows. But all ranks run one program, so the odd one is whoever first left the order that most of them kept.
class History {
 public:
  explicit History(Mesh mesh);

  void called(int rank, const Request& request);
  void finished(int rank);

  // Names the odd ranks, and says what they did. Where two sides are even, it names both.
  Failure blame() const;

 private:
  static constexpr int kEnd = -1;
  struct Entry {
    int kind = kEnd;  // index in kinds_
    Index elements = 0;
    auto operator<=>(const Entry&) const = default;
  };
  using Camps = std::map<Entry, std::vector<int>>;

  Camps camps_at(std::size_t position, const std::vector<int>& ranks, bool by_size) const;
  Failure verdict(std::size_t position, const Camps& camps, const Camps& everyone) const;
  std::string deed(std::size_t position, const std::vector<int>& ranks) const;

  Mesh mesh_;
  std::vector<Request> kinds_;  // calls without their size, which may rightly differ between groups
  std::map<std::string, int> kind_by_name_;
  std::vector<std::vector<Entry>> entries_;  // by rank
};

}  // namespace gradparity::comm
