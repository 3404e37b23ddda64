// The verdict of `check`, from a job's own judgement and that against a reference which the launcher made.
#pragma once

#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::decision {

// False where the job fails in what a reference would be given, or broke down.
bool wants_reference(const Judgement& alone);

// `why` no reference could be made. Only a failure stands then.
Judgement without_reference(Judgement alone, const std::string& why);

// `doubts` are reasons for which the two runs may differ by right. With any, a difference is no finding.
Judgement with_reference(Judgement alone, Judgement compared, const Strings& doubts);

}  // namespace gradparity::diagnose::decision
