#include "harness/diagnose/trace.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "harness/noise/margins.h"

namespace gradparity::diagnose {

using capture::Kind;

bool reduces_gradients(const Collective& call, const Mesh& mesh) {
  return (call.op == "all_reduce" || call.op == "reduce_scatter") &&
         (call.reduce == "sum" || call.reduce == "avg" || call.reduce.empty()) &&
         (call.phase == "backward" || call.phase == "sync" || call.phase.empty()) && mesh.size(call.axes) > 1;
}

Strings gradient_keys(const Collective& call, const capture::Step& step) {
  Strings keys;
  for (const std::string& key : call.keys) {
    const std::string full = key.starts_with(key_of(Kind::grad, "")) ? key : key_of(Kind::grad, key);
    if (step.has(full)) keys.push_back(full);
  }
  return keys;
}

namespace {

// The microbatches in which a rank reduced each gradient, by axis and key.
using Reductions = std::map<std::pair<std::string, std::string>, std::vector<std::optional<int>>>;

Reductions named_reductions(const capture::Step& step, const capture::Record& record) {
  Reductions seen;
  for (const Collective& call : *record.collectives) {
    if (!reduces_gradients(call, step.mesh())) continue;
    const Strings carried = gradient_keys(call, step);
    for (const std::string& axis : step.mesh().wide(call.axes)) {
      for (const std::string& key : std::set(carried.begin(), carried.end()))
        seen[{axis, key}].push_back(call.microbatch);
    }
  }
  return seen;
}

// Stock DDP reduces copies in buckets, which name no gradient. Together they have as many elements as all of those.
bool add_buckets(const capture::Step& step, const capture::Record& record, Reductions& seen) {
  std::map<std::pair<std::string, std::optional<int>>, double> unnamed;  // elements, by axis and microbatch
  for (const Collective& call : *record.collectives) {
    const bool floats = !call.dtype || is_float(*call.dtype);
    if (call.op != "all_reduce" || !call.keys.empty() || !floats || !reduces_gradients(call, step.mesh())) continue;
    for (const std::string& axis : step.mesh().wide(call.axes))
      unnamed[{axis, call.microbatch}] += static_cast<double>(call.elements.value_or(0));
  }
  if (unnamed.empty()) return false;
  std::set<std::string> keys;
  double held = 0;
  for (const capture::Entry& entry : record.entries) {
    if (capture::kind(entry.key) != Kind::grad) continue;
    held += static_cast<double>(entry.flat ? entry.flat->size() : entry.box.size());
    if (!entry.empty()) keys.insert(entry.key);
  }
  bool any = false;
  for (const auto& [where, elements] : unnamed) {
    const double times = held > 0 ? std::floor(elements / held) : 0;
    if (times == 0 || elements > noise::margin::kMostInBuckets * times * held) continue;
    any = true;
    for (const std::string& key : keys)
      std::ranges::fill_n(std::back_inserter(seen[{where.first, key}]), times > 1 ? 2 : 1, where.second);
  }
  return any;
}

}  // namespace

std::optional<Twice> reduced_twice(const capture::Step& step) {
  const std::size_t microbatches = step.microbatches();
  std::map<std::pair<bool, std::string>, std::set<std::string>> found;  // by uncertainty and axis
  const auto search = [&](Reductions& seen, bool inferred) {
    for (auto& [where, when] : seen) {
      std::ranges::sort(when);
      const auto labelled = std::ranges::upper_bound(when, std::optional<int>());
      const bool repeats = std::adjacent_find(labelled, when.end()) != when.end();
      // A call that names no microbatch may belong to any, so it is one too many only beyond their number.
      const bool surplus = labelled != when.begin() && when.size() > std::max<std::size_t>(microbatches, 1);
      const bool uncertain = inferred || (!repeats && !step.has(key_of(Kind::microbatch_loss)));
      if (repeats || surplus) found[{uncertain, where.first}].insert(where.second);
    }
  };
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) continue;
    Reductions seen = named_reductions(step, record);
    search(seen, false);
    if (add_buckets(step, record, seen)) search(seen, true);
  }
  if (found.empty()) return std::nullopt;
  const auto& where = found.begin()->first;
  Twice twice{.axis = where.second, .keys = step.keys(Kind::grad), .certain = !where.first};
  std::erase_if(twice.keys, [&](const std::string& key) { return !found.begin()->second.contains(key); });
  return twice;
}

void add_witness(std::vector<Witness>& witnesses, int rank, Collective call) {
  // A rank that made a call twice gets two lines.
  const auto same =
      std::ranges::find_if(witnesses, [&](const Witness& w) { return w.call == call && w.ranks.back() != rank; });
  if (same != witnesses.end()) {
    same->ranks.push_back(rank);
  } else {
    witnesses.push_back({{rank}, std::move(call)});
  }
}

std::vector<Witness> witnesses_of(const capture::Step& step, const std::string& key) {
  constexpr std::size_t kMostLines = 32;
  const std::string name = capture::name_in(key), gradient = key_of(Kind::grad, name);
  std::vector<Witness> witnesses;
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) continue;
    for (const Collective& call : *record.collectives) {
      const auto carried =
          std::ranges::find_if(call.keys, [&](const auto& k) { return k == key || k == name || k == gradient; });
      if (carried == call.keys.end()) continue;
      Collective shown = call;
      shown.keys = {*carried};
      add_witness(witnesses, record.rank, std::move(shown));
      if (witnesses.size() > kMostLines) witnesses.pop_back();
    }
  }
  return witnesses;
}

}  // namespace gradparity::diagnose
