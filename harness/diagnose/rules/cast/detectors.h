// The five ways in which a narrow type shows, and what they all need to know.
#pragma once

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::cast {

Answer in_storage(const Question& asked);
Answer in_reduction(const Question& asked);
Answer in_transfer(const Question& asked);
Answer by_underflow(const Question& asked);
Answer by_bits(const Question& asked);

// What is declared for a name: the last override that covers it, or else the run's.
std::optional<DType> declared_compute(const Step& step, const std::string& name);
std::optional<DType> declared_reduce(const Step& step, const std::string& name);

// The narrowest dtype in which the candidate may keep this key.
DType meant(const Evidence& evidence, const std::string& key);

// Whether `used` lacks bits that `wanted` has, or its range, as fp16 lacks bf16's.
bool loses(DType used, DType wanted);

Finding finding_for(const Strings& keys, std::string message, std::string note);

}  // namespace gradparity::diagnose::rules::cast
