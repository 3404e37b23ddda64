// What runs have shown, in words: their findings, their sensitivity and what limits their verdict. summary.cpp puts
// these together for a whole report.
#pragma once

#include "harness/report/summary.h"

namespace gradparity::report {

using Runs = std::vector<const Run*>;

// The item's place in the list, at whose end it is added if it is new.
std::size_t index_in(Strings& items, const std::string& item);

std::string subject_of(const Run& run);   // "tp=4  bf16"
std::string list_runs(const Runs& runs);  // "ddp=4 in fp32 and bf16; tp=4 in bf16"

// Each text once. In a block they come before all that only qualifies the verdict.
std::vector<Line> warnings_of(const Runs& runs);

// Of some runs that did not pass and came to the same end: the first one's blocks, which name the others.
std::vector<Block> blocks_of_alike(const Runs& runs);

// The step, stage and layer of the first finding, which the run must have.
std::string where_runs_part(const Run& run);

// Of one or more runs that passed.
Block block_of_passes(const Runs& runs);
std::string claim_of(const Runs& runs);    // what they would have caught, short enough for the first line
Strings stages_checked(const Runs& runs);  // by all of them

}  // namespace gradparity::report
