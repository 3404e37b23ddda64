// All faults, and attaching a scenario's to a rank.
#pragma once

#include "harness/faults/fault.h"

namespace gradparity::faults {

const Faults& catalogue();

// Throws InputError with the nearest name. `where` starts its message.
const Fault& fault_named(const std::string& name, const std::string& where);

// Throws InputError for an unknown fault, for a limit that it cannot take, and for one that fits nothing.
void check_faults(const scenario::Scenario& scenario, const reference::Blueprint& blueprint);

// Why one of the faults would change nothing in this job. Nothing if all apply.
std::optional<std::string> obstacle(const std::vector<scenario::Fault>& faults, const RunSetup& job);

// `step` is read whenever a hook runs, so it must outlive the seams, as must the other arguments.
Seams attach(const std::vector<scenario::Fault>& faults, const RunSetup& job, int rank, const int& step);

// "tp > 1; no sp"
std::string where_it_applies(const Fault& fault);

// Empty if the judge names the fault from the sharded run alone.
std::string why_it_needs_a_reference(const Fault& fault);

}  // namespace gradparity::faults
