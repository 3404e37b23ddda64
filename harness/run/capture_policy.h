// How much of a scenario's runs is kept, chosen so that they fit the machine.
#pragma once

#include "harness/capture/record.h"
#include "harness/parallel/rank.h"
#include "harness/run/footprint.h"
#include "harness/run/machine.h"

namespace gradparity::run {

struct CapturePolicy {
  MemoryMode mode;
  bool recorder_grade = false;
  bool saved = false;  // the captures are written to folders
  Strings notes;       // for the report, on what was chosen and not asked for

  // The record as the judge is to see it.
  capture::Record as_evidence(capture::Record record) const;
};

// The scenario has its layouts. Throws InputError, with what would fit, if it cannot.
CapturePolicy choose_policy(const reference::Model& model, const scenario::Scenario& scenario, const Machine& machine,
                            const cli::EvidenceOptions& evidence, bool saved);

// Whether kernels use several cores, and module outputs are captured only when asked for.
bool is_large(const reference::Blueprint& blueprint);

// Keeps the heap from growing far past what is in use, at some cost in page faults. It holds for the whole process.
void keep_heap_tight();

// Gives freed memory back to the system, where the heap would keep it.
void release_memory();

}  // namespace gradparity::run
