#include "harness/diagnose/decision/audits.h"

#include <algorithm>

#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/evidence/balance.h"

namespace gradparity::diagnose::decision {
namespace {

using capture::Audit;
using capture::Capture;

Stage stage_for(Cause cause) {
  switch (cause) {
    case Cause::initial_state: return Stage::state;
    case Cause::data_mismatch:
    case Cause::shared_randomness: return Stage::data;
    case Cause::forward_divergence: return Stage::forward;
    case Cause::missing_wait: return Stage::gradients;
    default: return Stage::update;
  }
}

// Each once, as the first step and rank that has it says it.
void collect(const Capture& capture, const Overrides& overrides, std::vector<Audit>& audits) {
  for (Index number : capture.steps()) {
    const auto step = capture.step(number);
    for (const capture::Record& record : step->records()) {
      for (Audit audit : record.audits) {
        const bool had_keys = !audit.keys.empty();
        std::erase_if(audit.keys, [&](const std::string& key) { return overrides.ignores(key); });
        const bool is_ignored = overrides.ignores(key_of_audit(audit)) || (had_keys && audit.keys.empty());
        if (!is_ignored && std::ranges::count(audits, audit.text, &Audit::text) == 0) audits.push_back(audit);
      }
    }
  }
}

Finding finding_of(const Audit& audit, Cause cause, const Capture& candidate) {
  Finding finding{.cause = cause, .tensors = audit.keys, .message = audit.text, .help = audit.help, .source = audit.at};
  if (cause == Cause::forward_divergence && !audit.keys.empty()) finding.module = capture::name_in(audit.keys[0]);
  if (!audit.at.empty()) finding.message += ", at " + audit.at;
  finding.notes.push_back("if that is intended, pass --ignore " + key_of_audit(audit));
  const Index number = candidate.has(audit.step) ? audit.step : candidate.steps().front();
  return complete(std::move(finding), *candidate.step(number), stage_for(cause));
}

// A race explains whatever the gradients show. The pins hid any other from the comparison, so it stands beside that.
bool leads(const Finding& audited, const Finding& other) {
  return audited.cause == Cause::missing_wait ? other.stage.known() >= Stage::forward
                                              : audited.stage.known() < other.stage.known();
}

// Whether the other finding is of a module that returns before the one whose sum differs.
bool is_of_earlier_module(const Finding& other, const Finding& sum, const Capture& candidate) {
  if (other.cause != Cause::forward_divergence || !other.module || !sum.module || !candidate.has(sum.step)) return true;
  const auto step = candidate.step(sum.step);
  for (const std::string& key : step->keys(capture::Kind::activation)) {
    const std::string name = capture::name_in(key);
    if ((*sum.module + ".").starts_with(name + ".")) return false;
    if (name == *other.module) return true;
  }
  return true;
}

// The audit of the sums compares the two runs' passes, as the judge does, only more finely. So it gives way to whatever
// sets them apart earlier or keeps them from a verdict, and takes the place of a later module's difference.
void add_sum(Finding sum, const Capture& candidate, Judgement& judgement) {
  const auto comes_before = [&](const Finding& other) {
    if (other.step != sum.step) return other.step < sum.step;
    return other.stage.known() < Stage::forward ||
           (other.stage.known() == Stage::forward && is_of_earlier_module(other, sum, candidate));
  };
  if (judgement.verdict == Verdict::inconclusive || std::ranges::any_of(judgement.findings, comes_before)) return;
  std::erase_if(judgement.findings, [](const Finding& other) { return other.cause == Cause::forward_divergence; });
  judgement.findings.insert(judgement.findings.begin(), std::move(sum));
}

}  // namespace

std::string key_of_audit(const Audit& audit) { return "audit/" + audit.code; }

std::set<std::string> overridable_keys(const std::vector<const Capture*>& captures) {
  static const Strings kOfPins{"weights", "batches", "rng", "settings", "copies", "loss", "sums"};
  std::set<std::string> keys;
  for (const Capture* capture : captures) {
    for (Index number : capture->steps()) {
      const auto step = capture->step(number);
      for (const std::string& code : step->is_launched() ? kOfPins : Strings{})
        keys.insert(key_of_audit({.code = code}));
      keys.insert(step->keys().begin(), step->keys().end());
      for (const std::string& key : step->contributed()) keys.insert({key, evidence::balance_key(key)});
      for (const capture::Record& record : step->records())
        std::ranges::transform(record.audits, std::inserter(keys, keys.end()), key_of_audit);
    }
  }
  return keys;
}

void add_audits(const Capture& candidate, const Capture* reference, const Overrides& overrides, Judgement& judgement) {
  std::vector<Audit> audits;
  collect(candidate, overrides, audits);
  if (reference != nullptr) collect(*reference, overrides, audits);
  std::ranges::stable_partition(audits, [](const Audit& audit) { return audit.code == "sums"; });
  std::vector<Finding>& findings = judgement.findings;
  for (const Audit& audit : audits) {
    const auto cause = value_named<Cause>(audit.cause);
    if (audit.cause.empty()) {
      judgement.warnings.push_back(audit.text + (audit.at.empty() ? "" : ", at " + audit.at) +
                                   (audit.help.empty() ? "" : "; " + audit.help));
      continue;
    }
    Finding finding = finding_of(audit, cause.value_or(Cause::unexplained), candidate);
    if (cause == Cause::forward_divergence) {
      add_sum(std::move(finding), candidate, judgement);
      continue;
    }
    const auto place = std::ranges::find_if(findings, [&](const Finding& other) { return leads(finding, other); });
    findings.insert(place, std::move(finding));
  }
  if (findings.empty() || judgement.verdict == Verdict::fail) return;
  if (!judgement.reason.empty()) judgement.notes.push_back("the step itself got no verdict: " + judgement.reason);
  judgement.verdict = Verdict::fail;
  judgement.reason.clear();
  judgement.reason_code = {};
  judgement.power.reset();
}

}  // namespace gradparity::diagnose::decision
