// How much memory a scenario will take, known before any of it is allocated.
#pragma once

#include "harness/parallel/rank.h"

namespace gradparity::run {

Index parameter_count(const reference::Blueprint& blueprint);

// An estimate of the peak, in bytes, of all of the job's ranks with their captures, the reference and the truth.
double footprint(const parallel::Job& job, bool in_processes, bool sketched = false);

// Throws InputError, with the estimate and what to shrink, if that is more than there is.
void check_footprint(const parallel::Job& job, bool in_processes, bool sketched = false);

}  // namespace gradparity::run
