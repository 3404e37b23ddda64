// Sends and receives in the traces that do not pair up.
#pragma once

#include <vector>

#include "harness/capture/step.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::rules {

// The first transfer from one rank to another whose ends disagree, or that has only one.
struct Unpaired {
  int sender = 0, receiver = 0;
  std::size_t position = 0;                              // among the transfers from that sender to that receiver
  const Collective *send = nullptr, *receive = nullptr;  // null for the end that is missing

  bool has_both_ends() const { return send != nullptr && receive != nullptr; }
  int absent() const { return send != nullptr ? receiver : sender; }
  int present() const { return send != nullptr ? sender : receiver; }
};

// Transfers may be asynchronous, so only the order between one sender and one receiver counts. A line without a peer
// could belong to any pair, so that rank's sends, or its receives, are left out. It finds nothing unless every rank has
// a trace.
std::vector<Unpaired> find_unpaired(const capture::Step& step);

Finding finding_for(const Unpaired& transfer, const capture::Step& step);

}  // namespace gradparity::diagnose::rules
