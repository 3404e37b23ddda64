#include "harness/comm/mpi/reductions.h"

#include <algorithm>
#include <array>

#include "harness/comm/reduce.h"

namespace gradparity::comm::mpi {
namespace {

constexpr std::array kTypes{DType::fp64, DType::fp32, DType::bf16, DType::fp16, DType::e4m3, DType::e5m2, DType::i64,
                            DType::i32,  DType::i16,  DType::i8,   DType::u64,  DType::u32,  DType::u16,  DType::u8};

// An operator is told nothing but the datatype, so each dtype has one of its own.
const std::array<MPI_Datatype, kTypes.size()>& own_types() {
  static const auto types = [] {
    std::array<MPI_Datatype, kTypes.size()> made{};
    for (std::size_t t = 0; t < made.size(); ++t) {
      const std::size_t width = size_of(kTypes[t]);
      MPI_Type_dup(width == 8   ? MPI_UINT64_T
                   : width == 4 ? MPI_UINT32_T
                   : width == 2 ? MPI_UINT16_T
                                : MPI_UINT8_T,
                   &made[t]);
    }
    return made;
  }();
  return types;
}

// MPI calls it from whichever thread is making progress.
template <Reduce kHow>
void combine(void* earlier, void* later, int* count, MPI_Datatype* type) {
  const DType dtype = kTypes[std::ranges::find(own_types(), *type) - own_types().begin()];
  const std::array inputs{static_cast<const std::byte*>(earlier), static_cast<const std::byte*>(later)};
  reduce(inputs, {later, static_cast<std::size_t>(*count), dtype}, kHow);
}

// A maximum of +0 and -0 is whichever came first. Were it declared commutative, replicas could get different bits.
template <Reduce kHow>
MPI_Op own_op() {
  static const auto op = [] {
    MPI_Op made = MPI_OP_NULL;
    MPI_Op_create(combine<kHow>, kHow == Reduce::sum ? 1 : 0, &made);
    return made;
  }();
  return op;
}

}  // namespace

Reduction reduction_for(DType dtype, Reduce how) {
  MPI_Datatype own = own_types().at(std::ranges::find(kTypes, dtype) - kTypes.begin());
  if (how == Reduce::max) return {own, own_op<Reduce::max>()};
  if (how == Reduce::min) return {own, own_op<Reduce::min>()};
  switch (dtype) {
    case DType::fp64: return {MPI_DOUBLE, MPI_SUM};
    case DType::fp32: return {MPI_FLOAT, MPI_SUM};
    // Unsigned sums wrap, and have the bits of the signed ones.
    case DType::i64:
    case DType::u64: return {MPI_UINT64_T, MPI_SUM};
    case DType::i32:
    case DType::u32: return {MPI_UINT32_T, MPI_SUM};
    default: return {own, own_op<Reduce::sum>()};
  }
}

}  // namespace gradparity::comm::mpi
