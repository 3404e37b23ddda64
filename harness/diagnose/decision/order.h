// The order in which the rules are asked, as a table.
#pragma once

#include <span>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::decision {

// The tensors of its stage that a rule is to explain.
enum class About : std::uint8_t {
  differing,    // all that differ
  first,        // the first that differs, since the later ones inherit its error
  unexplained,  // those that no finding so far names
  doubtful,     // those that only a widened bound lets through
};

// What a rule's finding does to the inquiry. Any finding ends it at the first row of a later stage.
enum class Claim : std::uint8_t {
  sole,       // it takes the place of all findings so far, and ends the inquiry
  certain,    // it is added, and what it leaves follows from it
  tentative,  // it is added, but a few tensors that fit among many that don't prove little
};

// The gradients are settled once findings name them all, or the first finding is certain.
enum class When : std::uint8_t {
  always,
  cut_short,   // always, even if the step ended before it had its gradients
  unnamed,     // nothing is found yet
  incomplete,  // nothing is found yet, or gradients are left to explain
  unsettled,
  hopeless,  // they are unsettled, and most of those that differ are left
};

struct Row {
  Stage stage;
  rules::Rule rule;
  About about = About::differing;
  Claim claim = Claim::sole;
  When when = When::always;
  int times = 1;  // it is asked again while it explains more: for a second axis, or a second factor
};

std::span<const Row> order_of_rules();

}  // namespace gradparity::diagnose::decision
