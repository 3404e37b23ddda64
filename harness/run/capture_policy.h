// How much of a scenario's runs is kept, chosen so that they fit the machine.
#pragma once

#include "harness/capture/record.h"
#include "harness/parallel/rank.h"
#include "harness/run/machine.h"

namespace gradparity::run {

// How much memory a scenario will take, known before any of it is allocated.
Index parameter_count(const reference::Blueprint& blueprint);

// The ways in which a run can do with less.
struct MemoryMode {
  bool sketch = false;
  DType truth = DType::fp64;
};

// Estimates, in bytes.
struct Footprint {
  double weights = 0, activations = 0;  // the two parts of the peak of memory, each with what follows its size
  double disk = 0;                      // for steps that wait

  double memory() const { return weights + activations; }
};

// Of the leader's node: the truth, the reference, the ranks there, and what is kept of them all. That node has this
// many `processes`, or with 0 every rank as a thread. `saved` says that the captures are written to folders.
Footprint footprint_of(const parallel::RunSetup& job, const MemoryMode& mode, int processes, bool saved = false);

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

// Whether the scenario fits in memory when it captures the modules' outputs too. All processes call it together.
bool has_room_for_activations(const reference::Model& model, scenario::Scenario scenario, const Machine& machine,
                              const cli::EvidenceOptions& evidence);

// Whether kernels use several cores, and memory is worth saving.
bool is_large(const reference::Blueprint& blueprint);

// Keeps the heap from growing far past what is in use, at some cost in page faults. It holds for the whole process.
void keep_heap_tight();

// Gives freed memory back to the system, where the heap would keep it.
void release_memory();

}  // namespace gradparity::run
