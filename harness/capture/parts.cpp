// Ranks that hold different parts of a model, as stages and experts are, each declare their own part alone.
#include <algorithm>
#include <set>

#include "harness/capture/step.h"

namespace gradparity::capture {
namespace {

void take_narrower(std::optional<DType>& type, std::optional<DType> other) {
  if (other && (!type || narrower(*other, *type))) type = other;
}

// The types of a part's parameters, where the whole model's are others.
void declare_by_name(const Record& part, Precision& whole) {
  const Precision& own = part.precision;
  if (own.compute == whole.compute && own.reduce == whole.reduce && own.master == whole.master) return;
  for (const Entry& entry : part.entries) {
    if (kind(entry.key) == Kind::grad)
      whole.overrides.push_back({name_in(entry.key), own.compute, own.reduce, own.master});
  }
}

Precision joined_precision(const std::vector<const Record*>& parts) {
  Precision whole;
  for (const Record* part : parts) {
    for (auto type :
         {&Precision::compute, &Precision::reduce, &Precision::master, &Precision::floor, &Precision::accumulate})
      take_narrower(whole.*type, part->precision.*type);
    whole.tf32 = whole.tf32 || part->precision.tf32;
    whole.float8 = whole.float8 || part->precision.float8;
  }
  for (const Record* part : parts) {
    declare_by_name(*part, whole);
    std::ranges::copy(part->precision.overrides, std::back_inserter(whole.overrides));
  }
  return whole;
}

// A part's n-th clip is its share of the model's n-th. One that names no keys covers all of the part's gradients.
std::vector<Clip> joined_clips(const std::vector<const Record*>& parts) {
  std::vector<Clip> clips = std::ranges::max(parts, {}, [](const Record* part) { return part->clips.size(); })->clips;
  for (std::size_t i = 0; i < clips.size(); ++i) {
    // A part that does not clip at all is held to the others' clip, which then shows that.
    const auto is_whole = [&](const Record* part) { return i >= part->clips.size() || part->clips[i].keys.empty(); };
    if (std::ranges::all_of(parts, is_whole)) continue;
    std::set<std::string> keys;
    for (const Record* part : parts) {
      if (i >= part->clips.size()) continue;
      keys.insert(part->clips[i].keys.begin(), part->clips[i].keys.end());
      for (const Entry& entry : part->entries) {
        if (is_whole(part) && kind(entry.key) == Kind::grad) keys.insert(entry.key);
      }
    }
    clips[i].keys.assign(keys.begin(), keys.end());
  }
  return clips;
}

Place part_of(const Record& record) {
  Place place = record.place;
  for (std::size_t a = 0; a < place.size(); ++a) place[a] = record.mesh.axes[a].splits_model() ? place[a] : 0;
  return place;
}

}  // namespace

bool hold_other_parts(const Record& a, const Record& b) { return part_of(a) != part_of(b); }

void join_parts(std::vector<Record>& records) {
  std::set<Place> seen;
  std::vector<const Record*> parts;
  for (const Record& record : records) {
    if (seen.insert(part_of(record)).second) parts.push_back(&record);
  }
  if (parts.size() < 2) return;
  const auto as_first = [&](const Record* part) { return part->precision == parts[0]->precision; };
  const Precision precision = std::ranges::all_of(parts, as_first) ? parts[0]->precision : joined_precision(parts);
  const std::vector<Clip> clips = joined_clips(parts);
  for (Record& record : records) std::tie(record.precision, record.clips) = std::pair(precision, clips);
}

}  // namespace gradparity::capture
