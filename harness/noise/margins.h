// MARGINS. Nothing here follows from the noise model or from its false-alarm rate: each is a chosen number, with the
// reason for its size. Every other threshold of the judge comes from NoiseModel. "Roundings" are unit roundoffs.
#pragma once

#include "harness/core/box.h"

namespace gradparity::noise::margin {

// Tensors

// The last roundings, which the reference may have been spared. Wide types also round at every addition.
constexpr double kLastRoundingsNarrow = 1, kLastRoundingsWide = 32;
// A value that is stored, multiplied or divided once, in a run that does so at another moment.
constexpr double kOneOperation = 4;
// A gradient whose terms cancel keeps their rounding errors: this share of a typical neighbour's bound.
constexpr double kResidueShare = 1.0 / 32;
// Without a truth, a tensor of n elements gets at least 1 + this / sqrt(n) times a large one's bound. Few elements
// often means few terms too, as in a first convolution, whose error a single ReLU that flips can carry.
constexpr double kFewElements = 2;
// Up to this many tensors a model counts as shallow. Beyond, errors grow with the fourth root of their number.
constexpr double kShallow = 64;
// Replicas that round independently are 1.4 times the expected error apart, a third of the bound.
constexpr double kReplicaShare = 0.5;
// Up to this many times its bound, an error might yet be rounding that the model underrates.
constexpr double kNearBound = 3;
// A tie is between two single logits, of the worst of all tokens, where a tensor's bound is on an average.
constexpr double kTie = 3;
// One element may be this many times the tensor's relative bound off, relative to the largest element.
constexpr double kPeak = 4;
// An independent repeat is as far from the candidate as from the reference. It counts for at most this times that.
constexpr double kRepeatNearness = 2;

// A common factor

// The loss's weight can round up in one run and down in the other, for every token alike.
constexpr double kCommonRoundingsBf16 = 1.7, kCommonRoundings = 4;
// The share of the gradients' error that may lie along the gradients, however many or few the tokens are.
constexpr double kLeastCommonShare = 0.2, kMostCommonShare = 0.7;
// The share of a drift that lies along the gradients, and the share that reaches the loss.
constexpr double kDriftInFactor = 1.0 / 8, kDriftInLoss = 1.0 / 4;
// One large tensor can carry a fit, so the median tensor must show this share of the factor's distance from 1.
constexpr double kSharedFactor = 0.5;

// A factor whose binary logarithm is this far from a whole number shows without the same bits too.
constexpr double kAnotherScale = 0.03;

// The loss

// A mean over tokens averages their errors down. With a truth, half of this is allowed beside the measured error.
constexpr double kLossRoundingsNarrow = 4, kLossRoundingsWide = 256;
// Numbers that two programs computed from the same terms, in double precision or from fp32 parts.
constexpr double kSameNumber = 1e-6;
// Roundings in the ranks' and microbatches' losses, and in their mean.
constexpr double kMeanRoundings = 16;
// Weighting by tokens must shrink the gap to the reference's loss to this share, or to this share of skew^2.
constexpr double kReweightedGap = 1.0 / 4, kReweightedSkew = 1.0 / 16;
// Wrong weights give an error of about their skew, in most tensors.
constexpr double kLeastOfSkew = 0.5, kMostOfSkew = 4, kMedianOfError = 1.0 / 16;
// Shares of the loss that differ by less than this are one share, computed in two ways.
constexpr double kUnequalShares = 1e-4;
// Gradients differ beyond doubt at this many times the measured noise, or this share of the assumed bound.
constexpr double kAboveMeasured = 2, kAboveAssumed = 1.0 / 4;

// Norms

// Adding up the norms of many tensors and ranks.
constexpr double kNormRoundings = 64;
// Shards are summed in another order than the whole tensor, in which the shortfall is simulated.
constexpr double kShortfall = 1.5;
// The shortfall of a tensor of a billion elements stays below this.
constexpr double kMostShortfall = 0.25;
// A norm at a round number suggests a clip if the chance of that is below the first, and shows one below the second.
constexpr double kSuggestsClip = 0.2, kShowsClip = 1e-3;
// The same where the run logged that very norm.
constexpr double kShowsClipDespiteLog = 1e-4;
// Gradients with fewer distinct magnitudes than this were typed in, and may have a round norm by design.
constexpr Index kLeastComputed = 32;

// Updates and later steps

// Adam gives a gradient that is lost in its noise a full step, of either sign. So an update is judged only on the
// elements whose gradient is this many times its error.
constexpr double kClearGradient = 8;
// An update may be off by this many times what its gradient's errors predict, and no element may move further than this
// many times the reference's furthest.
constexpr double kUpdate = 4;
// With this many elements, the prediction is cut to this many times the share of it that the reference showed.
constexpr double kLeastToLearn = 64, kLearnedShare = 1.5;
// An earlier step's errors are known only on average, and can turn some elements' updates round. So many in one part.
constexpr double kFlips = 2;
// From the same gradients, one kernel gives the same weights but for the last bit of so many.
constexpr double kFlippedWeights = 4;
// A weight that never moved is a fault if the reference moved this many of its judged elements, and 1 in this many.
constexpr double kLeastMoved = 8;
// An error that is carried from one step into the next, or from a gradient into its square.
constexpr double kCarried = 2;
// Rounding the weights to bf16 moves gradients by 5 to 15 times as much, and so does any other small change to them.
constexpr double kSensitivity = 16;
// Where a capture shows no update, a step is taken to move the weights by this share: generously, and typically.
constexpr double kGenerousUpdate = 0.05, kTypicalUpdate = 0.02;

// Truths and repeats

// One that is further from the reference than this is of another run: at all, and in step 0 by the assumed bound.
constexpr double kMostNoise = 0.5, kMostTimesAssumed = 256, kAlwaysCredible = 1e-4;
// A truth is far if its median distance is this share of the assumed bound, and this many times that between the runs,
// while the runs are no further apart than this share of that bound.
constexpr double kFarShare = 0.5, kFarRatio = 4, kNearShare = 0.25;
// A gradient is all residue if the truth's is smaller than this share of the reference's distance from it.
constexpr double kAllResidue = 0.25;

// Verdicts

// A check that could miss this error, over all gradients together, gives no verdict.
constexpr double kWidestUseful = 0.5;
// A sharded run's sums overflow earlier by at most their number of terms, and a loss scaler halves its scale at each
// skip. It may skip this many steps more than that explains.
constexpr double kSpareSkips = 1;

// Two commands

// Another kernel may hold two constants in 16 bits, so a gradient's factor is a fault only past so many roundings.
constexpr double kRoundedConstants = 2;
// It must be fitted to this many elements.
constexpr Index kLeastForCleanFactor = 64;
// Two logged numbers are the same if they are this near, which is the last digit that most logs print.
constexpr double kSameLog = 0.005;

// Explanations

// An explanation must leave at most this share of the error. Averaging two rounding errors leaves 0.7.
constexpr double kExplained = 0.5;
// The same where rounding could be the cause after all, or where the explanation picks its own ranks.
constexpr double kWellExplained = 0.25;
// Replicas take part in a missing sync from this share of their bound on.
constexpr double kNoticeable = 0.25;
// Any two numbers are in proportion. A factor is fitted to this many elements, or this many where rounding could be the
// cause.
constexpr Index kLeastForFactor = 4, kLeastInDoubt = 8;
// Fewer values than this fit some hypothesis by chance: in a rank's part, in a gradient that shows a second cause, or
// in two batches that are equal.
constexpr Index kLeastTelling = 16;
// A factor is a size of the mesh if it is this near: at most, and where it rests on fewer elements than that.
constexpr double kKnownFactor = 0.05, kKnownFactorAlone = 0.02;
// Sums of squares cancel, so they resolve a residual of this size at best.
constexpr double kResolution = 1e-7;
// In a 16-bit type fewer consecutive values than this can recur by chance.
constexpr Index kLeastRecurring = 4;
// So few values may be this many times their share of the tensor's bound off.
constexpr double kStretch = 2;

// Two ranks' rows are the same by design if this share is, and so many for each row that a rank repeats itself, plus
// one. Ranks that each shuffle a small data set have fewer in common.
constexpr double kSharedRows = 0.75, kLeastSharedRows = 6;

// Sketches

// So many ranks or microbatches may be given factors of their own, to explain a difference.
constexpr std::size_t kMostPicked = 16;
// Fitting noise with so many leaves well over the inverse of this share of it.
constexpr double kIdlePick = 1.5;
// A part's samples are weighed against this many of the whole tensor's mean.
constexpr double kPriorSamples = 0.25;

// With fewer samples that have a gradient, an update is judged on its buckets, and is allowed at least this share.
constexpr double kLeastTouched = 16, kLeastUnmasked = 0.02;

// The balance

// The root mean square of a rounding error, in roundoffs: 0.42 for spread values, and 0.58 just above a power of two.
constexpr double kRoundingError = 0.5;
// Bounds in fp32 and fp64 are far finer than any fault, so they can spare this factor for orders of summation.
constexpr double kWideSums = 4;
// Many like terms round alike once each is lost in the sum's last bits. This share of the worst case is allowed.
constexpr double kLikeTerms = 1.0 / 8;
// The factor that a run declares is taken for the common one if this share of the gradients has it.
constexpr double kUsualShare = 1.0 / 3;
// No loss and no gradient could agree after the model's output was off by this much.
constexpr double kOverwritten = 0.25;
// A fitted factor may be off by this share of a typical gradient's rounding, of which little lies along the gradient.
constexpr double kFittedFactor = 0.25;
// A weight is none if it is below this share of the others', and is theirs if it is within this of it.
constexpr double kLostWeight = 0.02;
// A loss scale is told from other factors if it is above this many times the ranks.
constexpr std::size_t kLeastLossScale = 16;
// A narrow sum leaves at least this share of its bound.
constexpr double kLeastOfNarrow = 1.0 / 32;
// A weight that stayed is a fault if its update should have been this many roundings of its values.
constexpr double kVisibleUpdate = 16;

// Calls without keys are a wrapper's buckets if they hold the gradients' elements, and at most this many times as many.
constexpr double kMostInBuckets = 1.05;

// Casts

// A reduction with no keys carries gradients if it has more elements than this.
constexpr Index kLeastAnonymous = 16;
// Values that must all fit a narrow type: in a tensor that is past its bound, and in one that is not.
constexpr Index kLeastExact = 2, kLeastExactWithinBound = 12;
// The same for a sum of narrow terms, which often fits. Most sums of two bf16 values fit fp16.
constexpr Index kLeastExactSums = 256, kLeastExactSumsInFp16 = 2048;
// In 16 bits and after a step, one ill-conditioned token can take one gradient this far past its bound.
constexpr double kNearMiss = 1.5;
// A tensor is dense if this share of its sampled values is not zero.
constexpr double kDense = 0.99;
// Rounded values are within this many roundings of the reference's; gradients, which round many times, within this.
constexpr double kCastRoundings = 8, kCastRoundingsOfGradients = 32;
// A sum that was rounded once more is at least this many roundings from the reference's.
constexpr double kRoundedAgain = 0.25;
// Small values that must all lie on fp16's grid, and the chance of that at the reference's rate.
constexpr double kLeastOnGrid = 12, kGridChance = 1e-9;

}  // namespace gradparity::noise::margin
