// Everything that is measured of one step, before any rule reads it.
#pragma once

#include <map>
#include <memory>

#include "harness/diagnose/clipping.h"
#include "harness/diagnose/comparison.h"
#include "harness/diagnose/loss.h"
#include "harness/diagnose/rows.h"

namespace gradparity::diagnose {

// One step of each capture. The truth and the repeat may be null.
struct Sides {
  std::shared_ptr<const Step> reference, candidate, truth, repeat;
};

// How far the candidate, and the reference, are from the baseline.
struct Errors {
  double candidate = 0, reference = 0;
};

// What the earlier steps leave to this one.
struct History {
  Index steps = 0;  // compared so far
  bool failed = false;
  std::shared_ptr<const Step> previous;           // the candidate's step before, or else the reference's
  std::map<std::string, Errors> gradient_noise;   // by name: the largest error of an element, in root mean square
  std::map<std::string, double> weight_distance;  // by name: from the reference's, after the last update
  std::set<std::string> idle;                     // names whose gradients were rounding residue
  bool truth_ahead = false;                       // the truth took a step that a loss scaler made the reference skip
  std::string updates_unknown;                    // why optimizer states cannot be taken to match
};

// One factor fitted over all gradients.
struct CommonScale {
  double factor = 1, bound = 0;
  bool ok = true;
};

struct Evidence {
  Sides sides;
  const History& history;
  const Overrides& overrides;

  DType compute = DType::fp32, reference_compute = DType::fp32;
  compare::Rounding rounding;
  bool measured = false;  // there is a truth; one that cannot measure this run's rounding is dropped
  double drift = 0;       // the relative error of gradients that earlier updates explain

  Comparisons state;         // weights, buffers and optimizer state
  Comparisons fixed_inputs;  // those without rows
  RowMatch rows;
  Comparisons forward, backward, gradients;
  LossEvidence loss;
  CommonScale scale;
  ClipAudit clipping;
  Comparisons updates;

  std::map<std::string, std::string> unchecked;  // by stage, why
  Strings notes;
  std::string distrust;  // why the reference, truth or repeat cannot serve
  bool excused = false;  // a loss scaler skipped the step on all ranks, so that infinities are no fault

  const Step& reference() const { return *sides.reference; }
  const Step& candidate() const { return *sides.candidate; }
  Index step() const { return candidate().number(); }

  // Every comparison, in the order of the stages.
  Suspects all() const;
};

// `next` holds the following step, for captures that show an update only as the next step's weights.
std::unique_ptr<Evidence> gather_evidence(Sides sides, const Sides& next, const History& history,
                                          const Overrides& overrides);

// What this step adds to the history.
void remember(const Evidence& evidence, History& history);

}  // namespace gradparity::diagnose
