#include "harness/diagnose/evidence/rows.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "harness/compare/viewed_tensor.h"

namespace gradparity::diagnose::evidence {
namespace {

using capture::Block;
using capture::Field;
using capture::TensorView;

// What the ranks of one place on the data axes hold of a key.
struct Share {
  int leader = 0;
  Index first_row = 0;  // advisory
  Shape shape;          // as far as the blocks reach
  std::vector<Block> blocks;
};

void add_block(Block block, Share& share) {
  share.shape.resize(block.box.extent.size());
  for (std::size_t d = 0; d < share.shape.size(); ++d)
    share.shape[d] = std::max(share.shape[d], block.box.offset[d] + block.box.extent[d]);
  share.blocks.push_back(std::move(block));
}

int row_dim(const Step& step, const std::string& key) { return step.pieces(key).front().entry->row_dim.value_or(-1); }

// In the order of the data ranks' places.
std::vector<Share> shares_of(const Step& step, const std::string& key) {
  const int dim = row_dim(step, key);
  const AxisNames sharing = step.axes(&Axis::shares_rows);
  std::map<Place, Share> shares;
  std::map<std::pair<int, Shape>, Index> stacked;  // a rank's entries at one offset follow each other along the rows
  for (const auto& [rank, entry] : step.pieces(key)) {
    const int leader = step.leader(rank, sharing);
    for (Block& block : capture::blocks_of(*entry, rank)) {
      Index& rows = stacked[{rank, block.box.offset}];
      block.box.offset[dim] = rows;
      rows += block.box.extent[dim];
      Share& share = shares.try_emplace(step.place(leader), Share{leader, entry->row_offset.value_or(0)}).first->second;
      add_block(std::move(block), share);
    }
  }
  std::vector<Share> ordered;
  ordered.reserve(shares.size());
  for (auto& [place, share] : shares) ordered.push_back(std::move(share));
  return ordered;
}

struct Row {
  int leader = 0;
  std::vector<Field> values;  // one per input
  std::vector<std::size_t> hashes;
};

// All rows of a step, and the rows of each data rank.
struct Table {
  std::vector<Row> rows;
  std::vector<Index> counts;
  std::optional<std::pair<std::string, std::string>> split;  // a key whose replicas differ, and along which axis
  bool whole = true;
};

std::vector<Index> row_counts(const Step& step, const std::string& key) {
  std::vector<Index> counts;
  for (const Share& share : shares_of(step, key)) counts.push_back(share.shape[row_dim(step, key)]);
  return counts;
}

Index total(const std::vector<Index>& counts) { return std::accumulate(counts.begin(), counts.end(), Index{0}); }

// The share itself, or its microbatches where those are padded to different lengths.
std::vector<Share> of_one_length(const Share& share, int dim) {
  std::map<Index, Share> parts;  // by first row
  for (Block block : share.blocks) {
    Share& part = parts[std::exchange(block.box.offset[dim], 0)];
    part.leader = share.leader;
    add_block(std::move(block), part);
  }
  std::vector<Share> ordered;
  std::set<Shape> lengths;
  Index rows = 0;
  for (auto& [first, part] : parts) {
    Shape length = part.shape;
    rows += std::exchange(length[dim], 0);
    lengths.insert(length);
    ordered.push_back(std::move(part));
  }
  return lengths.size() > 1 && rows == share.shape[dim] ? ordered : std::vector{share};
}

Table table_of(const Step& step, const Strings& keys) {
  Table table{.counts = row_counts(step, keys[0])};
  table.rows.resize(total(table.counts));
  for (const std::string& key : keys) {
    const int dim = row_dim(step, key);
    auto row = table.rows.begin();
    std::vector<Share> shares;
    for (const Share& share : shares_of(step, key))
      std::ranges::move(of_one_length(share, dim), std::back_inserter(shares));
    for (const Share& share : shares) {
      if (!checked_elements(share.shape)) return {.whole = false};
      const TensorView view(step, key, share.shape, share.blocks);
      table.whole = table.whole && view.complete();
      if (!table.whole) return table;
      if (view.distinct_copies().size() > 1 && !table.split) {
        const AxisNames axes = disagreeing_axes(*compare::tensor_of(view), step, 0);
        if (!axes.empty()) table.split = {key, axes[0]};
      }
      const Field values = view.copy(0);
      Box box = Box::whole(share.shape);
      box.extent[dim] = 1;
      for (; box.offset[dim] < share.shape[dim]; ++box.offset[dim], ++row) {
        row->leader = share.leader;
        row->values.push_back(values.crop(box));
      }
    }
  }
  return table;
}

// The inputs that both hold with one row per example. An input such as [1, sequence] positions has no such rows.
Strings joint_keys(const Step& reference, const Step& run, const Overrides& overrides) {
  std::map<std::pair<std::vector<Index>, std::vector<Index>>, Strings> by_counts;
  for (const std::string& key : reference.keys(Kind::input)) {
    if (!run.has(key) || overrides.ignores(key) || row_dim(reference, key) < 0) continue;
    if (row_dim(run, key) != row_dim(reference, key) || run.shape(key).size() != reference.shape(key).size()) continue;
    by_counts[{row_counts(reference, key), row_counts(run, key)}].push_back(key);
  }
  const auto best = std::ranges::max_element(by_counts, {}, [](const auto& item) {
    return std::tuple(total(item.first.first) > 1, item.second.size(), total(item.first.first));
  });
  return best == by_counts.end() ? Strings{} : best->second;
}

// PyTorch casts to a 16-bit type by way of fp32, and rounding twice can end elsewhere than rounding once.
double as_cast(double value, DType dtype) {
  if (narrower(dtype, DType::fp32)) value = round_to(DType::fp32, value);
  return (is_float(dtype) ? round_to(dtype, value) : value) + 0.0;  // -0 is 0
}

// Hashes what all rows have, in the narrower dtype. Returns whether some rows are longer than others.
bool hash_rows(Table& a, Table& b, std::size_t k, DType dtype) {
  Shape common = a.rows[0].values[k].shape();
  bool padded = false;
  for (const Table* table : {&a, &b}) {
    for (const Row& row : table->rows) {
      padded = padded || row.values[k].shape() != common;
      std::ranges::transform(common, row.values[k].shape(), common.begin(),
                             [](Index x, Index y) { return std::min(x, y); });
    }
  }
  for (Table* table : {&a, &b}) {
    for (Row& row : table->rows) {
      std::vector<double> values = compare::read(row.values[k].crop(Box::whole(common)), {0, elements(common)});
      for (double& value : values) value = as_cast(value, dtype);
      const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
      row.hashes.push_back(std::hash<std::string_view>{}(bytes));
    }
  }
  return padded;
}

// Rows of unequal lengths: they must agree where both have values, and what is left should be one pad value.
class Padding {
 public:
  explicit Padding(std::size_t keys) : pads_(keys), uniform_(keys, true) {}

  static bool agree(const Row& a, const Row& b) {
    for (std::size_t k = 0; k < a.values.size(); ++k) {
      const Box both = overlap(a, b, k);
      if (compare::measure(a.values[k].crop(both), b.values[k].crop(both)).dd > 0) return false;
    }
    return true;
  }

  void note(const Row& a, const Row& b) {
    for (std::size_t k = 0; k < a.values.size(); ++k) {
      for (const Row* row : {&a, &b}) {
        for (const Box& tail : subtract(Box::whole(row->values[k].shape()), overlap(a, b, k))) {
          for (double value : compare::read(row->values[k].crop(tail), {0, tail.size()})) {
            if (!pads_[k]) pads_[k] = value;
            uniform_[k] = uniform_[k] && value == *pads_[k];
          }
        }
      }
    }
  }

  bool all_padding() const { return std::ranges::count(uniform_, false) == 0; }
  bool no_padding() const {
    for (std::size_t k = 0; k < pads_.size(); ++k) {
      if (pads_[k] && uniform_[k]) return false;
    }
    return !all_padding();
  }

 private:
  static Box overlap(const Row& a, const Row& b, std::size_t k) {
    return *intersect(Box::whole(a.values[k].shape()), Box::whole(b.values[k].shape()));
  }

  std::vector<std::optional<double>> pads_;
  std::vector<bool> uniform_;
};

std::optional<std::string> axis_of_repeats(const Step& run, const Table& table) {
  std::map<int, std::vector<std::vector<std::size_t>>> rows_of;
  for (const Row& row : table.rows) rows_of[row.leader].push_back(row.hashes);
  for (const std::string& axis : run.axes(Role::data)) {
    const auto as_its_peer = [&](const auto& item) {
      const auto peer = rows_of.find(run.leader(item.first, {axis}));
      return peer != rows_of.end() && peer->second == item.second;
    };
    if (std::ranges::all_of(rows_of, as_its_peer)) return axis;
  }
  return std::nullopt;
}

// The inputs whose rows differ taken alone; all of them where only their pairing does.
Strings differing_keys(const Strings& keys, const Table& a, const Table& b) {
  Strings differing;
  for (std::size_t k = 0; k < keys.size(); ++k) {
    const auto hashes = [&](const Table& table) {
      std::multiset<std::size_t> all;
      for (const Row& row : table.rows) all.insert(row.hashes[k]);
      return all;
    };
    if (hashes(a) != hashes(b)) differing.push_back(keys[k]);
  }
  return differing.empty() ? keys : differing;
}

}  // namespace

RowMatch match_rows(const Step& reference, const Step& run, const Overrides& overrides) {
  RowMatch match{.keys = joint_keys(reference, run, overrides)};
  if (match.keys.empty())
    return {.reason =
                "the captures have no input/ key with a batch dimension in common; record input/*, or log the batch"};
  Table expected = table_of(reference, match.keys), seen = table_of(run, match.keys);
  if (!expected.whole || !seen.whole) return {.reason = "the ranks' inputs do not fit together"};
  match.expected = std::ssize(expected.rows);
  match.seen = std::ssize(seen.rows);
  if (seen.split) {
    return {.state = RowMatch::State::different,
            .keys = {seen.split->first},
            .axis = seen.split->second,
            .replicas_differ = true};
  }

  bool padded = false;
  for (std::size_t k = 0; k < match.keys.size(); ++k) {
    const DType a = reference.dtype(match.keys[k]), b = run.dtype(match.keys[k]);
    padded = hash_rows(expected, seen, k, narrower(a, b) ? a : b) || padded;
  }
  std::map<std::vector<std::size_t>, std::vector<Index>> unseen;
  for (Index i = match.expected; i-- > 0;) unseen[expected.rows[i].hashes].push_back(i);
  Padding padding(match.keys.size());
  std::set<int> with_a_match;
  for (const Row& row : seen.rows) {
    const auto alike = unseen.find(row.hashes);
    if (alike == unseen.end()) {
      ++match.foreign;
      continue;
    }
    with_a_match.insert(row.leader);
    std::vector<Index>& left = alike->second;
    const auto same = std::find_if(left.rbegin(), left.rend(),
                                   [&](Index i) { return !padded || Padding::agree(row, expected.rows[i]); });
    if (same == left.rend()) {
      ++(left.empty() ? match.repeated : match.foreign);
      continue;
    }
    if (padded) padding.note(row, expected.rows[*same]);
    match.order.push_back(*same);
    left.erase(std::next(same).base());
  }
  match.missing = match.expected - std::ssize(match.order);

  const bool paired = match.missing == 0 && match.seen == match.expected;
  if (paired && padding.all_padding()) {
    match.state = RowMatch::State::matched;
    match.counts = seen.counts;
    return match;
  }
  // Rows that match on every rank show that any padding is at the end; without them it might be in front.
  const bool trailing = with_a_match.size() == seen.counts.size();
  if (padded && match.seen == match.expected && (paired ? !padding.no_padding() : !trailing)) {
    return {.reason =
                "the ranks' samples have other lengths than the reference's, and padding cannot be told from data; pad "
                "both runs alike"};
  }
  match.state = RowMatch::State::different;
  match.order.clear();
  match.axis = axis_of_repeats(run, seen);
  match.keys = differing_keys(match.keys, expected, seen);
  return match;
}

std::optional<TensorView> view_rows(const Step& step, const std::string& key, const RowMatch& match) {
  const int dim = row_dim(step, key);
  if (dim < 0) {
    TensorView view(step, key);
    const auto varies = [&](const std::string& axis) { return compare::tensor_of(view)->spread_along(axis) != 0; };
    const bool own =
        capture::has_rows(capture::kind(key)) && std::ranges::any_of(step.axes(&Axis::splits_tokens), varies);
    return own ? std::nullopt : std::optional(std::move(view));
  }
  std::vector<Share> shares = shares_of(step, key);
  if (match.state != RowMatch::State::matched) std::ranges::stable_sort(shares, {}, &Share::first_row);
  const bool reorder = !match.order.empty();
  if (reorder && shares.size() != match.counts.size()) return std::nullopt;
  // An activation may have several rows per example, as [batch * sequence, dim] has.
  const Index each = reorder ? shares[0].shape[dim] / match.counts[0] : 1;

  Shape shape = shares[0].shape;
  shape[dim] = 0;
  std::vector<Block> blocks;
  for (std::size_t s = 0; s < shares.size(); ++s) {
    Shape alike = shares[s].shape;
    const Index rows = std::exchange(alike[dim], shape[dim]), before = shape[dim];
    if (alike != shape || (reorder && rows != each * match.counts[s])) return std::nullopt;
    const auto target = [&](Index row) {
      return reorder ? match.order[(before + row) / each] * each + (before + row) % each : before + row;
    };
    for (const Block& block : shares[s].blocks) {
      const Index end = block.box.offset[dim] + block.box.extent[dim];
      for (Index first = block.box.offset[dim], last = first; first < end; first = last) {
        while (last < end && target(last) - target(first) == last - first) ++last;
        Box run = block.box;
        run.offset[dim] = first;
        run.extent[dim] = last - first;
        blocks.push_back(block.part(run));
        blocks.back().box.offset[dim] = target(first);
      }
    }
    shape[dim] += rows;
  }
  if (!checked_elements(shape)) return std::nullopt;
  TensorView view(step, key, shape, std::move(blocks));
  if (!view.complete()) return std::nullopt;
  return view;
}

}  // namespace gradparity::diagnose::evidence
