// What the judge concludes about one run. Plain data: harness/report renders it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/core/collective.h"
#include "harness/core/text.h"
#include "harness/diagnose/names.h"

namespace gradparity::diagnose {

GRADPARITY_ENUM(Verdict, pass, fail, inconclusive);

// The ranks that made the same call, as evidence for a finding.
struct Witness {
  std::vector<int> ranks;
  Collective call;
};

struct Finding {
  Named<Cause> cause;
  Index step = 0;
  Strings tensors;  // the keys that show the cause itself
  std::optional<std::string> axis;
  std::optional<double> factor;
  std::optional<int> rank;
  std::optional<std::string> module;
  std::string message;                     // what happened, in one line: "4 gradients were never summed over axis tp"
  Strings notes;                           // the evidence in words
  std::string help;                        // what to look at
  std::map<std::string, double> evidence;  // the evidence in numbers
  std::vector<Witness> collectives;        // the calls that carried the first of `tensors`
  Index consequences = 0;                  // later differences that follow from this one
  Named<Stage> stage;
  std::vector<int> ranks;             // those at fault, where they are several but not all
  std::optional<int> pipeline_stage;  // the index on the pipeline axis of all ranks that hold `tensors`
  std::vector<int> experts;           // their numbers, where the fault lies with some
  std::string module_class;           // of `module`
  std::string source;                 // the user's file and line that the first note speaks of, if it does
};

// One key in one step. Errors are relative L2 distances, of the worst replica, and may be NaN or infinite.
struct TensorResult {
  Index step = 0;
  std::string key;
  double error = 0, bound = 0;
  bool ok = true;  // can be false within the bound: replicas disagree, or one element is far off
  // The error of what each rank holds, by rank; NaN for a rank that holds nothing. Only where `ok` is false.
  std::vector<double> rank_errors;
};

// A step's scalars. A rank that recorded none has NaN; a vector is empty if no rank did.
struct StepScalars {
  Index step = 0;
  std::optional<double> loss, reference_loss, reference_grad_norm;  // `loss` is the ranks' combined
  std::vector<double> losses, tokens, grad_norms;                   // by rank
  bool skipped = false;
  std::optional<double> balance_factor;  // the gradients over the sums of their contributions
};

struct Unchecked {
  Named<Stage> stage;
  std::string reason;
};

// The smallest relative errors that would have been caught for certain.
struct Power {
  double overall = 0;  // over all gradients together
  double scale = 0;    // a factor common to all gradients
  double weakest = 0;  // in `weakest_tensor` alone
  std::string weakest_tensor;
  std::optional<double> rank;       // over all the gradients that one rank holds, where there are several
  std::optional<double> clip_norm;  // these two where their stage was checked
  std::optional<double> update;     // over the updates of all weights together, where rounding does not hide them
  std::optional<double> balance;    // of any one gradient from the sum of its contributions
  std::optional<double> forward;    // in any one of the recorded outputs of modules
};

// The claims that hold for both.
Power weaker(const Power& a, const Power& b);

// A user's --bound, or --ignore where `bound` is empty.
struct Override {
  std::string pattern;
  std::optional<double> bound;
  Index matched = 0;  // keys
};

// Some sampled steps of a watched run.
struct Sample {
  Index first_step = 0, last_step = 0;
  Index steps = 0;  // that were sampled, from the first to the last
  // By stage, the largest error as a multiple of its bound; infinite for a finding that no bound measures.
  std::map<std::string, double> of_bound;
};

struct NoVerdict {
  Reason code;
  std::string text;
};

struct Judgement {
  Verdict verdict = Verdict::inconclusive;
  std::string reason;  // why there is no verdict
  Named<Reason> reason_code;
  std::vector<Finding> findings;  // the root cause first
  Mesh mesh;
  std::vector<Place> places;  // by rank
  std::string bounds;         // "same_bits", "measured", "dtype" or "balance"; empty if nothing was compared
  bool repeat = false;        // a repeat of the reference widened the bounds
  std::vector<Named<Stage>> checked;
  std::vector<Unchecked> unchecked;
  std::optional<Power> power;
  std::vector<Override> overrides;
  std::vector<TensorResult> tensors;  // step by step, in the order of the stages
  std::vector<StepScalars> steps;
  std::vector<Sample> samples;  // of a watched run, whose `tensors` and `steps` are those of one sample
  Strings notes;
  Strings warnings;     // of what may be wrong though the verdict does not rest on it
  Strings differences;  // between two commands, before either was given anything of the other's

  static Judgement without_verdict(NoVerdict why) { return {.reason = std::move(why.text), .reason_code = why.code}; }

  void withhold(NoVerdict why) {
    verdict = Verdict::inconclusive;
    reason = std::move(why.text);
    reason_code = why.code;
    power.reset();
  }
};

}  // namespace gradparity::diagnose
