#include "machine/counters.h"

#include <algorithm>
#include <cmath>

#include "error.h"

namespace emulator {
namespace {

constexpr uint32_t kBanks = 32, kBankBytes = 4, kSectorBytes = 32;

// Whether every lane wants the same data as the lane whose index differs from its own by `bit`.
bool partners_agree(const uint32_t* offsets, Mask lanes, int bit) {
  FOR_EACH_BIT(lane, lanes) {
    if ((lanes >> (lane ^ bit) & 1) && offsets[lane] != offsets[lane ^ bit]) return false;
  }
  return true;
}

// The most distinct words that these lanes want from one bank. Accesses are aligned and of one size, so two
// of them share all their banks or none, and the first word stands for the rest.
uint32_t deepest_bank(const uint32_t* offsets, Mask lanes) {
  uint32_t words[kBanks][kWarpSize], depths[kBanks] = {};
  FOR_EACH_BIT(lane, lanes) {
    const uint32_t word = offsets[lane] / kBankBytes, bank = word % kBanks;
    uint32_t* const end = words[bank] + depths[bank];
    if (std::find(words[bank], end, word) == end) words[bank][depths[bank]++] = word;
  }
  return *std::max_element(depths, depths + kBanks);
}

std::string quoted(std::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    json += c;
  }
  return json + '"';
}

void append_item(std::string& list, const std::string& item) { list += (list.empty() ? "" : ",") + item; }

std::string as_json(const std::map<std::string, uint64_t>& counts) {
  std::string items;
  for (const auto& [name, count] : counts) append_item(items, quoted(name) + format(":%lu", count));
  return "{" + items + "}";
}

uint64_t scaled(uint64_t count, double weight) { return std::llround(count * weight); }

}  // namespace

void Traffic::add(const Traffic& more, double weight) {
  executions += scaled(more.executions, weight);
  bytes += scaled(more.bytes, weight);
  transactions += scaled(more.transactions, weight);
  ideal_transactions += scaled(more.ideal_transactions, weight);
}

void InstructionTraffic::add(const InstructionTraffic& more, double weight) {
  executions += scaled(more.executions, weight);
  tma_bytes += scaled(more.tma_bytes, weight);
  shared.add(more.shared, weight);
  global.add(more.global, weight);
}

uint64_t count_instructions(const std::vector<InstructionTraffic>& traffic) {
  uint64_t total = 0;
  for (const InstructionTraffic& instruction : traffic) total += instruction.executions;
  return total;
}

// A pass serves 128 bytes: a whole warp's 4-byte accesses, half of its 8-byte ones or a quarter of its
// 16-byte ones. Only lanes in the same pass can conflict.
void count_wavefronts(Traffic& traffic, const uint32_t* offsets, uint32_t bytes, Mask lanes,
                      bool pairs_merge) {
  uint32_t lanes_per_pass = kBanks * kBankBytes / std::max(bytes, kBankBytes);
  if (bytes > kBankBytes && pairs_merge &&
      (partners_agree(offsets, lanes, 1) || partners_agree(offsets, lanes, 2))) {
    lanes_per_pass *= 2;
  }
  ++traffic.executions;
  traffic.bytes += bytes * __builtin_popcount(lanes);
  for (uint32_t first = 0; first < kWarpSize; first += lanes_per_pass) {
    const Mask pass = lanes & (kAllLanes >> (kWarpSize - lanes_per_pass) << first);
    if (!pass) continue;
    ++traffic.ideal_transactions;
    traffic.transactions += deepest_bank(offsets, pass);
  }
}

// An aligned access never straddles two sectors.
void count_sectors(Traffic& traffic, const uint64_t* addresses, const uint32_t* bytes, Mask lanes) {
  uint64_t sectors[kWarpSize];
  uint32_t wanted[kWarpSize] = {};  // One bit for each byte of a sector.
  size_t count = 0;
  FOR_EACH_BIT(lane, lanes) {
    const uint64_t sector = addresses[lane] / kSectorBytes;
    const size_t place = std::find(sectors, sectors + count, sector) - sectors;
    if (place == count) sectors[count++] = sector;
    wanted[place] |= ((1u << bytes[lane]) - 1) << addresses[lane] % kSectorBytes;
    traffic.bytes += bytes[lane];
  }
  uint32_t distinct_bytes = 0;
  for (size_t place = 0; place < count; ++place) distinct_bytes += __builtin_popcount(wanted[place]);
  ++traffic.executions;
  traffic.transactions += count;
  traffic.ideal_transactions += round_up(distinct_bytes, kSectorBytes) / kSectorBytes;
}

void Counters::reset(bool samples_blocks) {
  counting_ = true;
  samples_blocks_ = samples_blocks;
  kernels_.clear();
  calls_.clear();
}

void Counters::note_call(const char* name) {
  if (!counting_) return;
  const std::string_view exported = name;
  ++calls_[std::string(exported.substr(0, exported.find('_')))];
}

void Counters::note_launch(const Kernel& kernel) {
  executed_.insert(kernel.name);
  if (counting_) ++kernels_[kernel.name].launches;
}

void Counters::add_traffic(const Kernel& kernel, const std::vector<InstructionTraffic>& traffic,
                           uint64_t longest_block) {
  KernelCounts& counts = kernels_[kernel.name];
  counts.longest_blocks += longest_block;
  for (size_t index = 0; index < traffic.size(); ++index) {
    const SourceLine& source = kernel.sources[index];
    if (traffic[index].executions) counts.opcodes[std::string(source.opcode)] += traffic[index].executions;
    if (traffic[index].tma_bytes) counts.tma_bytes[std::string(source.opcode)] += traffic[index].tma_bytes;
    for (const Space space : {Space::shared, Space::global}) {
      const Traffic& more = space == Space::shared ? traffic[index].shared : traffic[index].global;
      if (more.executions == 0) continue;
      const Site site(source.number, space, source.tidy_text(), source.opcode, kernel.code[index].loop_depth);
      counts.sites[site].add(more);
    }
  }
}

std::string Counters::counts_as_json() const {
  std::string kernels;
  for (const auto& [name, counts] : kernels_) {
    std::string accesses;
    for (const auto& [site, traffic] : counts.sites) {
      const auto& [line, space, text, opcode, loop_depth] = site;
      const char* const unit = space == Space::shared ? "wavefronts" : "sectors";
      append_item(accesses,
                  format(R"({"line":%d,"text":%s,"opcode":%s,"space":%s,"loop_depth":%d,)"
                         R"("executions":%lu,"bytes_requested":%lu,"%s":%lu,"ideal_%s":%lu})",
                         line, quoted(text).c_str(), quoted(opcode).c_str(),
                         quoted(kSpaceNames[size_t(space)]).c_str(), loop_depth, traffic.executions,
                         traffic.bytes, unit, traffic.transactions, unit, traffic.ideal_transactions));
    }
    append_item(kernels,
                quoted(name) + format(R"(:{"launches":%lu,"accesses":[%s],"opcodes":%s,)"
                                      R"("tma_bytes":%s,"longest_blocks":%lu})",
                                      counts.launches, accesses.c_str(), as_json(counts.opcodes).c_str(),
                                      as_json(counts.tma_bytes).c_str(), counts.longest_blocks));
  }
  return format(R"({"kernels":{%s},"calls":%s})", kernels.c_str(), as_json(calls_).c_str());
}

std::string Counters::executed_kernels_as_json() const {
  std::string names;
  for (const std::string& name : executed_) append_item(names, quoted(name));
  return "[" + names + "]";
}

}  // namespace emulator
