// Drives the thread pool from several callers, for ThreadSanitizer. Tasks write plain memory that their
// caller then reads, so a missing hand-over is a reported race.
#include <atomic>
#include <chrono>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/thread_pool.h"

namespace pk::cpu {
int usable_cores() { return 4; }  // So that workers spin, and are lent cores, on any machine.
}  // namespace pk::cpu

namespace {

std::atomic<int> wrong{0};

void call_many_times(int seed) {
  std::mt19937 random(seed);
  for (int round = 0; round < 1500; ++round) {
    if (random() % 50 == 0) pk::cpu::set_thread_count(1 + random() % 6);
    if (random() % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const int64_t count = 2 + random() % 20, failing = random() % 200, slow = random() % 400;
    std::vector<int64_t> results(count);
    try {
      pk::cpu::parallel_for(count, 6, [&](int64_t task) {
        if (task == failing) throw std::runtime_error("a task failed");
        if (task == slow) std::this_thread::sleep_for(std::chrono::microseconds(400));
        results[task] += task;
      });
      wrong +=
          failing < count || std::accumulate(results.begin(), results.end(), 0) != count * (count - 1) / 2;
    } catch (const std::runtime_error&) {
      wrong += failing >= count;
    }
  }
}

}  // namespace

int main() {
  call_many_times(0);
  std::vector<std::thread> callers;
  for (int seed = 1; seed <= 4; ++seed) callers.emplace_back(call_many_times, seed);
  for (std::thread& caller : callers) caller.join();
  return wrong != 0;
}
