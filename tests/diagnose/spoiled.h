// The sample capture of format 1, with faults put in.
#pragma once

#include "harness/capture/capture.h"
#include "tests/capture/records.h"

namespace gradparity::tests {

inline capture::Capture sample(const char* name) {
  return capture::Capture::open(Path(GRADPARITY_SOURCE_DIR) / "tests/capture/format1" / name);
}

inline capture::Capture single() { return sample("single"); }

// The sample's sharded run, with one kind of key changed on the ranks from `first` on.
inline capture::Capture spoiled(const std::string& kind, double factor, int first) {
  std::vector<capture::Record> records = sample("sharded").step(1)->records();
  for (capture::Record& record : records) {
    for (capture::Entry& entry : record.entries) {
      if (capture::kind(entry.key) != capture::kind(kind) || record.rank < first) continue;
      std::vector<double> values(entry.stored.size());
      for (Index i = 0; i < entry.stored.size(); ++i) values[i] = factor * entry.stored[i];
      entry.stored = stored(entry.stored.shape, values, entry.stored.dtype);
    }
  }
  return capture::Capture::of(std::move(records));
}

}  // namespace gradparity::tests
