#include "harness/capture/sketch.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "harness/core/parallel.h"

namespace gradparity::capture {
namespace {

// Sums of values between these stay far from the ends of fp32's range.
constexpr double kLeastInFp32 = 1e-24, kMostInFp32 = 1e24;

bool needs_fp64(DType type) { return type == DType::fp64 || !is_float(type); }

// An entry with rows is sketched row by row, each as a tensor of its own.
Shape sketched_shape(const Entry& entry) {
  Shape shape = entry.shape;
  if (entry.row_dim) shape[*entry.row_dim] = 1;
  return shape;
}

Index position_of(Index sample, Index size) {
  const Index stratum = size / kSamples;
  return sample * stratum + sample * (size % kSamples) / kSamples + mix(sample + 1) % stratum;
}

// Where an element of the flattened tensor lies among the entry's stored values, if it does.
std::optional<Index> stored_index(const Entry& entry, const Shape& shape, Index position) {
  Index index = 0, stride = 1;
  for (std::size_t d = shape.size(); d-- > 0; position /= shape[d]) {
    const Index inside = position % shape[d] - entry.box.offset[d];
    if (inside < 0 || inside >= entry.box.extent[d]) return std::nullopt;
    index += inside * stride;
    stride *= entry.box.extent[d];
  }
  if (!entry.flat) return index;
  return index >= entry.flat->begin && index < entry.flat->end ? std::optional(index - entry.flat->begin)
                                                               : std::nullopt;
}

// The block's values in the order in which an entry would store them.
double value_at(const Block& block, Index index) {
  Index at = 0;
  for (std::size_t d = block.strides.size(); d-- > 0; index /= block.box.extent[d])
    at += index % block.box.extent[d] * block.strides[d];
  return load(block.data + at * size_of(block.dtype), block.dtype);
}

std::shared_ptr<const Sketch> pack(const Folded& sums, const std::vector<double>& values, DType of) {
  const bool extreme = sums.peak > kMostInFp32 || (sums.peak > 0 && sums.peak < kLeastInFp32);
  const DType type = needs_fp64(of) || extreme ? DType::fp64 : DType::fp32;
  const Index count = kBuckets + std::ssize(values);
  const auto bytes = std::make_shared<std::vector<std::byte>>(count * size_of(type));
  for (Index i = 0; i < count; ++i) {
    const double value = i < kBuckets ? sums.buckets[i] : values[i - kBuckets];
    store(bytes->data() + i * size_of(type), type, std::isfinite(value) ? value : 0);
  }
  return std::make_shared<const Sketch>(Sketch{{type, {count}, bytes->data(), bytes},
                                               sums.squares,
                                               sums.absolutes,
                                               sums.peak,
                                               static_cast<Index>(sums.nans),
                                               static_cast<Index>(sums.infinities)});
}

Entry without_values(Entry entry) {
  entry.stored.data = nullptr;
  entry.stored.owner.reset();
  return entry;
}

// `blocks` hold the values of `entry`, in order.
Entry sketch_of(Entry entry, const std::vector<Block>& blocks) {
  const Shape shape = sketched_shape(entry);
  Folded sums;
  for (const Block& block : blocks) fold(block, shape, sums);
  const auto stored_at = [&](Index index) {
    auto block = blocks.begin();
    for (; index >= block->box.size(); ++block) index -= block->box.size();
    return value_at(*block, index);
  };
  std::vector<double> values;
  for (int sample : samples_in(entry))
    values.push_back(stored_at(stored_index(entry, shape, position_of(sample, elements(shape))).value_or(0)));
  for (Index i = 0; i < std::min(kHead, entry.stored.size()); ++i) values.push_back(stored_at(i));
  entry.sketch = pack(sums, values, entry.stored.dtype);
  return without_values(std::move(entry));
}

std::vector<Entry> sketches_of(const Entry& entry) {
  const std::vector<Block> blocks = blocks_of(entry, 0);
  if (!entry.row_dim) return {sketch_of(entry, blocks)};
  const int dim = *entry.row_dim;
  Entry row = entry;
  row.shape[dim] = row.box.extent[dim] = row.stored.shape[dim] = 1;
  std::vector<Entry> rows;
  for (Box box = row.box; box.offset[dim] < entry.box.extent[dim]; ++box.offset[dim]) {
    Block block = blocks[0].part(box);
    block.box = row.box;
    rows.push_back(sketch_of(row, {block}));
  }
  return rows;
}

bool is_left_to_sketch(const Entry& entry) { return !entry.sketch && is_for_sketching(entry); }

// So many keep a parameter within 64 KiB, beside the six keys that it has under Adam.
int most_microbatches(std::size_t blocks, DType type) { return blocks > 1 ? 2 : needs_fp64(type) ? 4 : 16; }

template <class Stored>
void add_as(const std::byte* data, double factor, Buckets& sum) {
  for (int b = 0; b < kBuckets; ++b) {
    Stored value = 0;
    std::memcpy(&value, data + b * sizeof value, sizeof value);
    sum[b] += factor * value;
  }
}

}  // namespace

void add_buckets(const Stored& values, double factor, Buckets& sum) {
  (values.dtype == DType::fp64 ? add_as<double> : add_as<float>)(values.data, factor, sum);
}

bool is_for_sketching(const Entry& entry) {
  const Kind of = kind(entry.key);
  const bool has_values_read = of == Kind::input || is_nameless(of) || of >= Kind::argument;
  if (entry.empty() || has_values_read) return false;
  return elements(entry.shape) / (entry.row_dim ? entry.shape[*entry.row_dim] : 1) > kBuckets;
}

std::vector<int> samples_in(const Entry& entry) {
  const Shape row = entry.row_dim ? sketched_shape(entry) : Shape{};
  const Shape& shape = entry.row_dim ? row : entry.shape;
  const Index size = elements(shape), stratum = size / kSamples;
  Range span = span_of(entry.box, strides_of(shape));
  if (entry.flat && entry.box.size() == size) span = *entry.flat;
  std::vector<int> found;
  for (Index sample = span.begin / (stratum + 1); sample < kSamples && sample * stratum < span.end; ++sample) {
    if (stored_index(entry, shape, position_of(sample, size))) found.push_back(static_cast<int>(sample));
  }
  return found;
}

void fold(const Block& block, const Shape& shape, Folded& sums) {
  const bool native = block.dtype == DType::fp64 || block.dtype == DType::fp32 || block.dtype == DType::bf16;
  constexpr Index kMostWidened = 1 << 16;
  const auto width = static_cast<Index>(size_of(block.dtype));
  // Runs of one length that follow each other in storage share a call.
  std::vector<Index> starts;
  const std::byte* first = nullptr;
  Index length = 0;
  const auto flush = [&] {
    if (!starts.empty())
      gradparity_fold(first, static_cast<int>(width), std::ssize(starts), length, starts.data(), &sums);
    starts.clear();
  };
  std::vector<double> widened;
  Field(shape, {block}).for_each_run({0, elements(shape)}, [&](const Run& run) {
    for (Index done = 0; !native && done < run.count; done += kMostWidened) {
      widened.resize(std::min(kMostWidened, run.count - done));
      for (Index i = 0; i < std::ssize(widened); ++i) widened[i] = load(run.data + (done + i) * width, block.dtype);
      const Index start = run.start + done;
      gradparity_fold(widened.data(), sizeof(double), 1, std::ssize(widened), &start, &sums);
    }
    if (!native) return;
    if (starts.empty() || run.count != length || run.data != first + std::ssize(starts) * length * width) {
      flush();
      std::tie(first, length) = std::pair(run.data, run.count);
    }
    starts.push_back(run.start);
  });
  flush();
}

// Two sketches are compared, and each was summed in fp64 and then stored.
double resolution(DType stored, Index elements) {
  return 2 * unit_roundoff(stored) + unit_roundoff(DType::fp64) * std::sqrt(static_cast<double>(elements));
}

Record sketched(Record record) {
  if (std::ranges::none_of(record.entries, is_left_to_sketch)) return record;
  std::vector<std::vector<Entry>> made(record.entries.size());
  parallel_for(made.size(), [&](std::size_t i) {
    Entry& entry = record.entries[i];
    made[i] = is_left_to_sketch(entry) ? sketches_of(entry) : std::vector{std::move(entry)};
  });
  record.entries.clear();
  for (std::vector<Entry>& entries : made) std::ranges::move(entries, std::back_inserter(record.entries));
  return record;
}

std::shared_ptr<const Step> sketched(const std::shared_ptr<const Step>& step) {
  const auto has_more = [](const Record& record) { return std::ranges::any_of(record.entries, is_left_to_sketch); };
  if (!step || std::ranges::none_of(step->records(), has_more)) return step;
  std::vector<Record> records;
  for (const Record& record : step->records()) records.push_back(sketched(record));
  return std::make_shared<const Step>(std::move(records));
}

void ContributionLog::add(const std::vector<Entry>& blocks, int microbatch, bool added) {
  for (std::size_t b = 0; b < blocks.size(); ++b) {
    const Entry& entry = blocks[b];
    const int shared = std::min(microbatch, most_microbatches(blocks.size(), entry.stored.dtype) - 1);
    auto& [contribution, sums] = open_[{entry.key, shared, b}];
    if (!contribution.entry.key.empty()) {
      ++contribution.terms;
    } else {
      contribution = {without_values(entry), shared};
    }
    contribution.added += added ? 1 : 0;
    for (const Block& block : blocks_of(entry, 0)) fold(block, entry.shape, sums);
  }
}

std::vector<Contribution> ContributionLog::take() {
  std::vector<Contribution> all;
  for (auto& [place, open] : std::exchange(open_, {})) {
    open.contribution.entry.sketch = pack(open.sums, {}, open.contribution.entry.stored.dtype);
    all.push_back(std::move(open.contribution));
  }
  return all;
}

}  // namespace gradparity::capture
