// A capture: steps of one run, on disk or in memory.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "harness/capture/step.h"

namespace gradparity::capture {

class Capture {
 public:
  // Checks every file's header, and throws InputError for the first that is damaged or missing. Ignores stray files.
  static Capture open(const Path& folder);

  // Takes every rank's record of each step, in any order.
  static Capture of(std::vector<Record> records);

  // Adds a step, or replaces it. `load` is called each time that the step is asked for, so it need not be in memory.
  using Loader = std::function<std::shared_ptr<const Step>()>;
  void add(Index number, Loader load) { steps_[number] = std::move(load); }
  void add(const std::shared_ptr<const Step>& step);

  std::vector<Index> steps() const;
  bool has(Index step) const { return steps_.contains(step); }
  std::shared_ptr<const Step> step(Index number) const;
  // These two need a capture that has a step, as one that was opened does.
  std::shared_ptr<const Step> first_step() const { return steps_.begin()->second(); }
  std::shared_ptr<const Step> last_step() const { return steps_.rbegin()->second(); }

  // Writes the files into a new folder, which then takes the place of `folder`. An earlier capture there stays whole
  // until that moment.
  void write(const Path& folder) const;

 private:
  std::map<Index, Loader> steps_;
};

// The capture with `offset` added to each step's number. Steps that would come before step 0 are left out.
Capture shifted(const Capture& capture, Index offset);

// Where a baseline keeps its samples and random numbers, in files that are laid out as a capture's are.
inline Path pins_folder(const Path& capture) { return capture / "pins"; }

// The files in a folder that are named as a capture's are; none if there is no such folder.
std::vector<Path> files_in(const Path& folder);

// The same, by the step that each one's name gives.
std::map<Index, std::vector<Path>> files_by_step(const Path& folder);

// Throws InputError unless `folder` is missing or holds capture files alone, so that replacing it loses nothing else.
void check_replaceable(const Path& folder);

}  // namespace gradparity::capture
