// The ways in which a narrow type shows, and what they all need to know.
#pragma once

#include "harness/diagnose/evidence/declared.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::cast {

Rule in_storage, in_inputs, in_reduction, in_transfer, by_underflow, by_bits;

// The narrowest dtype in which the candidate may keep a key.
class IntendedDtype {
 public:
  explicit IntendedDtype(const Evidence& evidence)
      : evidence_(evidence), candidate_(evidence.candidate()), reference_(evidence.reference()) {}
  DType operator()(const std::string& key) const;
  bool computes_in(DType type, const std::string& key) const { return candidate_.of(key).compute == type; }

 private:
  const Evidence& evidence_;
  Declared candidate_, reference_;
};

// Whether `used` lacks bits that `wanted` has, or its range, as fp16 lacks bf16's.
bool loses(DType used, DType wanted);

Finding finding_for(const Strings& keys, std::string message, std::string note);

}  // namespace gradparity::diagnose::rules::cast
