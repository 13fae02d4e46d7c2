// Counts are interpolated between the blocks that run. Those are first spread over the grid, and then added
// halfway between neighbours that differ most. That finds where the counts step: at a ragged last block, or
// where the blocks of a persistent grid begin to get one tile fewer. Each block runs to its end, so a loop
// over tiles, or one that strides by the grid, needs no scaling of its own.
#include "machine/sampling.h"

#include <cmath>
#include <optional>

namespace emulator {
namespace {

constexpr uint64_t kFirstSamples = 6, kMostSamples = 48;
constexpr double kTolerance = 0.004;  // The share of the grid's count that one gap may leave in doubt.

struct Sample {
  std::vector<InstructionTraffic> traffic;
  double instructions = 0, bytes = 0;  // The bytes are of global memory.
};
using Samples = std::map<uint64_t, Sample>;

// Even spacing could fall in step with the rows of tiles, and see only one column of them.
uint64_t place_in_stratum(uint64_t stratum, uint64_t strata, uint64_t blocks) {
  constexpr double kGoldenRatio = 1.618033988749895;
  return (stratum + std::fmod((stratum + 1) * kGoldenRatio, 1.0)) * blocks / strata;
}

// A sample stands for itself, and for half of the blocks between it and each neighbour.
double weight_of(const Samples& samples, Samples::const_iterator sample) {
  const auto next = std::next(sample);
  const uint64_t before = sample == samples.begin() ? 0 : sample->first - std::prev(sample)->first - 1;
  const uint64_t after = next == samples.end() ? 0 : next->first - sample->first - 1;
  return 1 + (before + after) / 2.0;
}

// Equal neighbours may still have other blocks between them, as the edges of a grid of tiles recur in every
// row. So a gap is judged by the average step between samples as well as by its own.
std::optional<uint64_t> middle_of_worst_gap(const Samples& samples) {
  double most_doubt = kTolerance;
  std::optional<uint64_t> middle;
  for (const auto measure : {&Sample::instructions, &Sample::bytes}) {
    const auto step_before = [&](Samples::const_iterator right) {
      return std::abs(right->second.*measure - std::prev(right)->second.*measure);
    };
    double total = 0, mean_step = 0;
    for (auto sample = samples.begin(); sample != samples.end(); ++sample) {
      total += sample->second.*measure * weight_of(samples, sample);
      if (sample != samples.begin()) mean_step += step_before(sample) / (samples.size() - 1);
    }
    for (auto right = std::next(samples.begin()); total > 0 && right != samples.end(); ++right) {
      const uint64_t left = std::prev(right)->first, unseen = right->first - left - 1;
      const double doubt = (step_before(right) + mean_step) / 2 * unseen / total;
      if (doubt > most_doubt) most_doubt = doubt, middle = (left + right->first) / 2;
    }
  }
  return middle;
}

}  // namespace

std::vector<InstructionTraffic> sample_grid(uint64_t blocks, const BlockCounter& count_block) {
  Samples samples;
  const auto take = [&](uint64_t number) {
    if (samples.count(number)) return;
    Sample& sample = samples[number];
    sample.traffic = count_block(number);
    sample.instructions = count_instructions(sample.traffic);
    for (const InstructionTraffic& each : sample.traffic) sample.bytes += each.global.bytes + each.tma_bytes;
  };
  take(0);
  for (uint64_t stratum = 0; stratum < kFirstSamples; ++stratum) {
    take(place_in_stratum(stratum, kFirstSamples, blocks));
  }
  take(blocks - 1);
  while (samples.size() < kMostSamples) {
    const std::optional<uint64_t> number = middle_of_worst_gap(samples);
    if (!number) break;
    take(*number);
  }

  // Weights are whole or end in a half. Summing twice each, and halving last, keeps a uniform grid exact.
  std::vector<InstructionTraffic> doubled(samples[0].traffic.size()), grid(doubled.size());
  for (auto sample = samples.cbegin(); sample != samples.cend(); ++sample) {
    const double weight = 2 * weight_of(samples, sample);
    for (size_t at = 0; at < grid.size(); ++at) doubled[at].add(sample->second.traffic[at], weight);
  }
  for (size_t at = 0; at < grid.size(); ++at) grid[at].add(doubled[at], 0.5);
  return grid;
}

}  // namespace emulator
