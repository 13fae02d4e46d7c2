// Code that was generated for a sparse matrix, as a function in this process.
#pragma once

#include "core/sparse/generated.h"

namespace pk::cpu {

class GeneratedFunction final : public GeneratedCode {
 public:
  using Function = void (*)(const char* x, char* sums);

  // `owner` keeps the machine code in memory.
  GeneratedFunction(Function function, std::shared_ptr<void> owner)
      : function_(function), owner_(std::move(owner)) {}

  LaunchPtr prepare() const override { return std::make_unique<Call>(function_, owner_); }

 private:
  struct Call final : Launch {
    Call(Function function, std::shared_ptr<void> owner) : function(function), owner(std::move(owner)) {}
    void run(char* const* pointers, char*, const Stream&) const override {
      function(pointers[0], pointers[1]);
    }
    std::string kernel() const override { return "generated"; }

    Function function;
    std::shared_ptr<void> owner;
  };

  Function function_;
  std::shared_ptr<void> owner_;
};

}  // namespace pk::cpu
