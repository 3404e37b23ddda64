// The ways in which a narrow type shows, and what they all need to know.
#pragma once

#include "harness/diagnose/evidence/declared.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::cast {

Answer in_storage(const Question& asked);
Answer in_inputs(const Question& asked);
Answer in_reduction(const Question& asked);
Answer in_transfer(const Question& asked);
Answer by_underflow(const Question& asked);
Answer by_bits(const Question& asked);

// The narrowest dtype in which the candidate may keep a key.
class Meant {
 public:
  explicit Meant(const Evidence& evidence)
      : evidence_(evidence), candidate_(evidence.candidate()), reference_(evidence.reference()) {}
  DType operator()(const std::string& key) const;

 private:
  const Evidence& evidence_;
  Declared candidate_, reference_;
};

// Whether `used` lacks bits that `wanted` has, or its range, as fp16 lacks bf16's.
bool loses(DType used, DType wanted);

Finding finding_for(const Strings& keys, std::string message, std::string note);

}  // namespace gradparity::diagnose::rules::cast
