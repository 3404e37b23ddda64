// The one table that says which rules are asked, and which finding leads.
//
// Rules that look at the same evidence make a group, and are asked in turn. Of the groups' results, that of the
// earliest stage leads, and within a stage the strongest.
#pragma once

#include <span>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::decision {

// What a finding rests on, the strongest first.
enum class Strength : std::uint8_t {
  decisive,      // it explains whatever else the step shows
  cause,         // it names a cause
  cause_in_sum,  // it names one from the balance, which sees less of a gradient than a comparison does
  place,         // it says only where the runs differ
  place_in_sum,
  replicas,  // it says only that replicas differ
};

// The tensors of its stage that a rule is to explain.
enum class About : std::uint8_t {
  differing,    // all that differ
  first,        // the first that differs, since the later ones inherit its error
  unexplained,  // those that no finding so far names
  doubtful,     // those that only a widened bound lets through
};

// What a rule's finding does to its group. Any finding ends that at the first row of a later stage.
enum class Claim : std::uint8_t {
  sole,       // it takes the place of all findings so far, and ends the group
  certain,    // it is added, and what it leaves follows from it
  tentative,  // it is added, but a few tensors that fit among many that don't prove little
  by_size,    // likewise, and of such findings the one that explains the most gradients comes first
};

// A group is settled once its findings name every gradient that differs, or the first of them is certain.
enum class When : std::uint8_t {
  always,
  even_if_aborted,  // always, even if the step ended before it had its gradients
  unnamed,          // nothing is found yet
  incomplete,       // nothing is found yet, or gradients are left to explain
  unsettled,
  mostly_unexplained,  // it is unsettled, and most of the gradients that differ are left
};

struct Row {
  Stage stage;  // of the finding, unless the rule gives another
  rules::Rule* rule;
  Strength strength = Strength::cause;
  About about = About::differing;
  Claim claim = Claim::sole;
  When when = When::always;
  int times = 1;  // it is asked again while it explains more: for a second axis, or a second factor
};

// What the groups before it must have found.
enum class After : std::uint8_t {
  anything,
  no_decisive_finding,  // and with a reference, none before the gradients
  nothing,              // and its finding is dropped unless it leads
};

struct RuleGroup {
  std::vector<evidence::Pairing> steps;  // the kinds of step that it is for
  After after;
  std::vector<Row> rows;
  bool explains_all = false;  // whatever any other would find follows from its finding
};

std::span<const RuleGroup> rule_groups();

// Findings lead in the order of this.
std::pair<Stage, Strength> precedence_of(const Finding& finding, Strength strength);

// Whether what a run shows by itself leads over its comparison with a reference that was made for it. That reference
// runs the same code, so a cause that the comparison names, or a match, tells more.
bool leads_over_comparison(const Judgement& alone, const Judgement& compared);

}  // namespace gradparity::diagnose::decision
