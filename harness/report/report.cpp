#include "harness/report/report.h"

namespace gradparity::report {

using diagnose::Verdict;

Verdict outcome_of(const Report& report) {
  return report.unexpected && report.verdict == Verdict::pass ? Verdict::fail : report.verdict;
}

ExitCode exit_code(Verdict verdict) {
  return verdict == Verdict::pass ? kParity : verdict == Verdict::fail ? kDivergence : kNoVerdict;
}

std::string status_of(const Run& run) { return run.refused ? "refused" : name_of(run.judgement.verdict); }

std::map<std::string, std::string> base_versions() {
  const std::string version{
#include "version.inc"
  };
#ifdef __clang__
  const std::string compiler = fmt::format("Clang {}.{}.{}", __clang_major__, __clang_minor__, __clang_patchlevel__);
#else
  const std::string compiler = "GCC " __VERSION__;
#endif
  return {{"gradparity", version}, {"compiler", compiler}};
}

}  // namespace gradparity::report
