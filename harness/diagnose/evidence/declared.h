// What a run declares for a key: the last override that covers its name, or else the run's own.
#pragma once

#include "harness/capture/step.h"
#include "harness/core/text.h"

namespace gradparity::diagnose::evidence {

class Declared {
 public:
  explicit Declared(const capture::Step& step) : precision_(step.first().precision) {
    for (const capture::PrecisionOverride& item : precision_.overrides) overrides_.add(item.pattern);
  }

  capture::PrecisionOverride of(const std::string& key) const {
    capture::PrecisionOverride types{
        .compute = precision_.compute, .reduce = precision_.reduce, .master = precision_.master};
    for (std::size_t place : overrides_.covering(capture::name_in(key))) {
      const capture::PrecisionOverride& item = precision_.overrides[place];
      if (item.compute) types.compute = item.compute;
      if (item.reduce) types.reduce = item.reduce;
      if (item.master) types.master = item.master;
    }
    return types;
  }

 private:
  const capture::Precision& precision_;
  PatternIndex overrides_;
};

}  // namespace gradparity::diagnose::evidence
