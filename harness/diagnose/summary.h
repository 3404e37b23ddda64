// Turns each step's evidence into the judgement's tables, stages and power.
#pragma once

#include "harness/diagnose/evidence.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose {

class Summary {
 public:
  explicit Summary(Judgement& judgement) : judgement_(judgement) {}

  void add(const Evidence& evidence);

  // Call once, after the last step and with the findings in place.
  void finish();

 private:
  void add_tensors(const Evidence& evidence);
  void add_power(const Evidence& evidence);
  void note(const std::string& text);

  Judgement& judgement_;
  std::set<std::string> checked_, negligible_;
  std::map<std::string, std::pair<Index, std::string>> unchecked_;  // by stage: the first step, and why
  Index rank_errors_ = 0;
};

}  // namespace gradparity::diagnose
