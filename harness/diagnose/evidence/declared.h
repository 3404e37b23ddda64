// What a run declares for a key: the last override that covers its name, or else the run's own.
#pragma once

#include "harness/capture/step.h"
#include "harness/core/text.h"

namespace gradparity::diagnose::evidence {

class Declared {
 public:
  explicit Declared(const capture::Step& step);
  capture::PrecisionOverride of(const std::string& key) const;

 private:
  const capture::Precision& precision_;
  PatternIndex overrides_;
};

}  // namespace gradparity::diagnose::evidence
