// Turns each step's evidence into the judgement's tables, stages and power.
#pragma once

#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/evidence/balance.h"

namespace gradparity::diagnose::decision {

class Summary {
 public:
  explicit Summary(Judgement& judgement) : judgement_(judgement) {}

  void add(const Evidence& evidence, const Coverage& coverage);
  void note(const std::string& text);

  // Call once, after the last step and with the findings in place.
  void finish();

 private:
  void add_alone(const Evidence& evidence, const Coverage& coverage);
  void add_step(const Step& step, const Coverage& coverage, const Balance* balance);
  void add_stage(Stage stage, Index step, const std::string& why_unchecked);
  bool has_room_for_rank_errors();  // and takes it
  void add_sum_checks(Index step, const Balance& balance);
  void add_norms(Index step, const evidence::ClipAudit& audit);
  void add_tensors(const Evidence& evidence, const Coverage& coverage, const Balance* balance);
  void add_residue(const Evidence& evidence, const Coverage& coverage);
  void note_residue();

  Judgement& judgement_;
  std::set<Stage> checked_;
  std::map<Stage, std::pair<std::vector<Index>, std::string>> unchecked_;  // the steps, and why in the first
  std::string scale_unchecked_;
  std::set<std::string> negligible_, lost_updates_;
  std::map<std::string, double> doubtful_;  // the largest error from the reference
  Index rank_errors_ = 0;
};

}  // namespace gradparity::diagnose::decision
