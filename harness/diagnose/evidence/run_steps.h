// What the evidence of a step is gathered from: the captures' steps, and what the earlier steps left.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "harness/capture/step.h"

namespace gradparity::diagnose::evidence {

// One step of each capture. One that a run lacks is null.
struct RunSteps {
  std::shared_ptr<const capture::Step> reference, candidate, truth, repeat;

  Index number() const { return (candidate ? candidate : reference)->number(); }

  // Whether both runs hold their weights after the step. If not, the next step's weights stand in.
  bool record_updates() const {
    return !reference->keys(capture::Kind::updated).empty() && !candidate->keys(capture::Kind::updated).empty();
  }

  // Whether one run takes its weights from the other before each step, so that they say nothing of an update.
  bool copy_weights() const {
    const auto copies = [](const capture::Step& step) {
      return std::ranges::count(step.first().copied, capture::key_of(capture::Kind::param)) > 0;
    };
    return copies(*reference) || copies(*candidate);
  }

  bool shows_update_in_next_step() const {
    if (!reference || !candidate) return candidate && candidate->keys(capture::Kind::updated).empty();
    return !record_updates() && !copy_weights();
  }
};

// How far the candidate, and the reference, are from the baseline.
struct Errors {
  double candidate = 0, reference = 0;
};

struct History {
  Index steps = 0;  // compared since the last gap
  bool failed = false;
  bool took_microbatches = false;                 // the reference has computed the candidate's one by one
  std::shared_ptr<const capture::Step> previous;  // the candidate's step before, or else the reference's
  std::map<std::string, Errors> gradient_noise;   // by name: the largest error of an element, in root mean square
  std::map<std::string, double> weight_distance;  // by name: from the reference's, after the last update
  std::set<std::string> idle;                     // names whose gradients were rounding residue
  bool truth_ahead = false;                       // the truth took a step that a loss scaler made the reference skip
  std::string updates_unknown;                    // why optimizer states cannot be taken to match
  Index unmatched_skips = 0;                      // steps that a loss scaler skipped in one of the two runs alone
  std::set<std::string> counters;                 // keys of buffers that count each rank's own tokens
};

}  // namespace gradparity::diagnose::evidence
