#include "instructions/decoder.h"

#include <algorithm>

#include "instructions/lanewise.h"

namespace emulator {
namespace {

using Kind = Operand::Kind;

const OpcodeTable& all_opcodes() {
  static const OpcodeTable* const all = [] {
    auto* merged = new OpcodeTable;
    for (const auto table : {arithmetic_opcodes, async_copy_opcodes, bit_opcodes, comparison_opcodes,
                             control_opcodes, conversion_opcodes, matrix_opcodes, mbarrier_opcodes,
                             memory_opcodes, synchronization_opcodes, warpgroup_opcodes}) {
      merged->merge(table());
    }
    return merged;
  }();
  return *all;
}

constexpr auto negate_predicate = [](bool a) { return !a; };
constexpr auto add_offset = [](auto address, auto offset) { return address + offset; };

void do_nothing(Warp&, const Instruction&, Mask) {}

}  // namespace

Decoder::Decoder(KernelBuilder& builder, const Function& function, std::vector<Place> arguments)
    : builder_(builder),
      function_(function),
      body_(parse_body(function)),
      places_(std::move(arguments)),
      registers_(body_.registers.size()) {
  // The parameters of a call are passed in local memory.
  for (size_t index = places_.size(); index < body_.variables.size(); ++index) {
    const Variable& variable = body_.variables[index];
    places_.push_back(variable.space == Space::shared ? Place{Space::shared, builder.place_shared(variable)}
                                                      : Place{Space::local, builder.place_local(variable)});
  }
  find_lifetimes();
  find_accumulators();
}

// A register can borrow a slot if no jump lands between its first mention and its last.
void Decoder::find_lifetimes() {
  std::vector<bool> is_target(body_.statements.size() + 1);
  for (const Statement& statement : body_.statements) {
    for (const Operand& operand : statement.operands) {
      if (operand.kind == Kind::label) is_target[operand.index] = true;
    }
  }
  uint32_t last_target = 0;
  for (uint32_t index = 0; index < body_.statements.size(); ++index) {
    if (is_target[index]) last_target = index;
    const auto mention = [&](const Operand& operand) {
      if (operand.kind != Kind::reg) return;
      Register& mentioned = registers_[operand.index];
      const bool may_be_read_first = mentioned.first == index;
      if (may_be_read_first || mentioned.first < last_target) mentioned.may_be_short_lived = false;
      mentioned.first = std::min(mentioned.first, index);
      mentioned.last = index;
    };
    if (body_.statements[index].guard) mention(*body_.statements[index].guard);
    for_each_leaf(body_.statements[index].operands, mention);
  }
}

void Decoder::decode_body() {
  Kernel& kernel = builder_.kernel;
  builder_.call_stack.push_back(&function_);
  std::vector<uint32_t> starts;
  for (uint32_t index = 0; index < body_.statements.size(); ++index) {
    starts.push_back(kernel.code.size());
    decode_statement(index);
  }
  starts.push_back(kernel.code.size());
  for (const size_t jump : jumps_) {
    for (uint32_t& target : kernel.code[jump].operands) target = starts[target];
  }
  builder_.call_stack.pop_back();
  if (!function_.is_kernel) return;
  kernel.code.emplace_back().execute = exit_lanes;
  kernel.code.back().flow = Instruction::Flow::stop;
  kernel.sources.push_back({function_.body_line, "exit", "exit"});
}

void Decoder::decode_statement(uint32_t index) {
  statement_ = &body_.statements[index];
  if (statement_->opcode == ".branchtargets") return;
  std::string_view rest = statement_->opcode;
  name_ = rest.substr(0, rest.find('.'));
  for (rest.remove_prefix(name_.size()); !rest.empty(); rest.remove_prefix(modifiers_.back().size() + 1)) {
    modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));
  }
  const std::optional<Operand>& guard = statement_->guard;
  if (guard && guard->kind != Kind::reg) unsupported();
  guard_ = guard ? register_slot(*guard, false) : kAlwaysTrue;
  guard_inversion_ = guard && guard->negated ? kAllLanes : 0;

  const auto found = all_opcodes().find(name_);
  if (found == all_opcodes().end()) unsupported();
  std::vector<Instruction>& code = builder_.kernel.code;
  watch_accumulators();
  found->second(*this);
  if (!modifiers_.empty()) unsupported();

  for (const auto& [wide, narrow, is_signed] : widenings_) {
    emit(is_signed ? convert<int64_t, int32_t> : convert<uint64_t, uint32_t>, {wide, narrow});
  }
  widenings_.clear();
  // A hint has emitted nothing, and a call only its function's body, so each needs something to be counted
  // at.
  if (code.empty() || code.back().ends_statement) emit(do_nothing);
  code.back().ends_statement = true;
  code.back().tests_mbarrier = name_ == "mbarrier" && statement_->opcode.find("_wait") != std::string::npos;
  for (const auto& [slot, width] : scratch_) builder_.return_slot(slot, width);
  scratch_.clear();
  if (guard) release_slots(*guard, index);
  for_each_leaf(statement_->operands, [&](const Operand& operand) { release_slots(operand, index); });
}

void Decoder::release_slots(const Operand& operand, uint32_t statement) {
  if (operand.kind != Kind::reg) return;
  Register& mentioned = registers_[operand.index];
  if (!mentioned.borrowed || mentioned.last != statement) return;
  mentioned.borrowed = false;
  builder_.return_slot(*mentioned.slot, register_width(operand));
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::take_one_of(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view& modifier : modifiers) {
    if (take(modifier)) return &modifier - modifiers.begin();
  }
  return -1;
}

void Decoder::take_all_starting(std::string_view prefix) {
  const auto matches = [&](std::string_view modifier) { return modifier.substr(0, prefix.size()) == prefix; };
  modifiers_.erase(std::remove_if(modifiers_.begin(), modifiers_.end(), matches), modifiers_.end());
}

Type Decoder::take_type() {
  for (const std::string_view modifier : modifiers_) {
    const std::optional<Type> type = type_named(modifier);
    if (type && take(modifier)) return *type;
  }
  unsupported();
}

Space Decoder::take_space() {
  for (const std::string_view modifier : modifiers_) {
    const std::optional<Space> space = space_named(modifier);
    if (space && take(modifier)) return *space;
  }
  return Space::generic;
}

void Decoder::require_target(int arch, bool only_that_arch) const {
  const Target target = builder_.program.syntax.target;
  if (only_that_arch ? target.arch == arch && target.only_that_arch : target.arch >= arch) return;
  fail(CUDA_ERROR_INVALID_PTX, "%s needs the target sm_%d%s\n  in kernel %s",
       std::string(statement_->opcode).c_str(), arch, only_that_arch ? "a" : "",
       builder_.kernel.name.c_str());
}

void Decoder::unsupported() const {
  const SourceLine source{statement_->line, statement_->opcode, statement_->text};
  fail(CUDA_ERROR_INVALID_PTX, "unsupported instruction %s\n  in kernel %s\n  at PTX line %d: %s",
       std::string(source.opcode).c_str(), builder_.kernel.name.c_str(), source.number,
       source.tidy_text().c_str());
}

const Operand& Decoder::operand(size_t position) const {
  if (position >= operand_count()) unsupported();
  return statement_->operands[position];
}

std::vector<Operand> Decoder::elements(size_t position) const {
  const Operand& whole = operand(position);
  return whole.kind == Kind::list ? whole.items : std::vector{whole};
}

uint64_t Decoder::immediate(size_t position) const {
  if (operand(position).kind != Kind::integer) unsupported();
  return operand(position).value;
}

bool Decoder::is_predicate(size_t position) const {
  return operand(position).kind == Kind::reg && register_width(operand(position)) == Width::predicate;
}

Slot Decoder::register_slot(const Operand& operand, bool is_written) {
  Register& mentioned = registers_[operand.index];
  if (!mentioned.slot) {
    // Otherwise its value might be carried round a loop.
    mentioned.borrowed = mentioned.may_be_short_lived && is_written && guard_ == kAlwaysTrue;
    const Width width = register_width(operand);
    mentioned.slot = mentioned.borrowed ? builder_.borrow_slot(width) : builder_.new_slot(width);
  }
  return *mentioned.slot;
}

Slot Decoder::symbol_slot(const Operand& operand, Width width) {
  if (operand.kind == Kind::variable) return builder_.constant(places_[operand.index].address, width);
  std::optional<Slot> slot;
  if (operand.kind == Kind::symbol && width == Width::narrow) slot = builder_.special_register(operand.name);
  if (operand.kind == Kind::symbol && !slot) slot = builder_.module_variable(operand.name, width);
  if (!slot) unsupported();
  return *slot;
}

Slot Decoder::source(const Operand& operand, Type type) {
  const Width width = width_of(type);
  if (operand.kind == Kind::integer || operand.kind == Kind::float32 || operand.kind == Kind::float64) {
    return constant(operand.bits_as(type), type);
  }
  if (operand.kind != Kind::reg) {
    const Slot slot = symbol_slot(operand, width);
    if (operand.value == 0) return slot;
    const Handler add =
        width == Width::wide ? uniform<add_offset, uint64_t, 2> : uniform<add_offset, uint32_t, 2>;
    return emit_to_scratch(add, type, {slot, constant(operand.value, type)});
  }
  const Slot slot = register_slot(operand, false);
  // Stores and conversions may name a register that is wider than their type.
  if (register_width(operand) == Width::wide && width == Width::narrow) {
    return emit_to_scratch(convert<uint32_t, uint64_t>, type, {slot});
  }
  if (register_width(operand) != width) unsupported();
  return operand.negated ? emit_to_scratch(uniform<negate_predicate, bool, 1>, type, {slot}) : slot;
}

Slot Decoder::destination(const Operand& operand, Type type) {
  if (operand.name == "_") return scratch(type);
  if (operand.kind != Kind::reg) unsupported();
  const Slot slot = register_slot(operand, true);
  if (register_width(operand) == width_of(type)) return slot;
  // So may loads and conversions.
  if (register_width(operand) != Width::wide || type == Type::pred) unsupported();
  widenings_.push_back({slot, scratch(type), is_signed(type)});
  return widenings_.back().narrow;
}

Address Decoder::address(size_t position, Space space) {
  if (operand(position).kind != Kind::address || operand(position).items.size() != 1) unsupported();
  return address(operand(position).items[0], space);
}

Address Decoder::address(const Operand& base, Space space) {
  Address address;
  address.offset = base.value;
  address.space = space == Space::param && !function_.is_kernel ? Space::local : space;
  if (base.kind == Kind::reg) {
    address.base = register_slot(base, false);
    address.base_width = register_width(base);
  } else if (base.kind == Kind::integer) {
    address.base = constant(0, Type::u64);
  } else if (base.kind == Kind::variable) {
    address.base = constant(0, Type::u64);
    address.offset += places_[base.index].address;
    address.space = places_[base.index].space;
  } else {
    address.base = symbol_slot(base, Width::wide);
  }
  return address;
}

Slot Decoder::scratch(Type type) {
  scratch_.emplace_back(builder_.borrow_slot(width_of(type)), width_of(type));
  return scratch_.back().first;
}

Instruction& Decoder::emit(Handler handler, std::vector<Slot> operands) {
  if (!handler) unsupported();
  builder_.kernel.sources.push_back({statement_->line, statement_->opcode, statement_->text});
  Instruction& instruction = builder_.kernel.code.emplace_back();
  instruction.execute = handler;
  instruction.operands = std::move(operands);
  instruction.guard = guard_;
  instruction.guard_inversion = guard_inversion_;
  return instruction;
}

Slot Decoder::emit_to_scratch(Handler handler, Type result, std::vector<Slot> sources) {
  sources.insert(sources.begin(), scratch(result));
  return emit(handler, std::move(sources)).operands[0];
}

Instruction& Decoder::emit_typed(Handler handler, Type result, const std::vector<Type>& sources) {
  if (operand_count() != sources.size() + 1) unsupported();
  std::vector<Slot> slots = {destination(0, result)};
  for (const Type type : sources) slots.push_back(source(slots.size(), type));
  return emit(handler, std::move(slots));
}

Instruction& Decoder::emit_jump(Handler handler, std::vector<uint32_t> targets) {
  jumps_.push_back(builder_.kernel.code.size());
  Instruction& jump = emit(handler, std::move(targets));
  jump.flow = Instruction::Flow::jump;
  return jump;
}

void Decoder::inline_call(std::string_view name, const std::vector<Operand>& arguments_then_results) {
  const auto found = builder_.program.syntax.functions.find(name);
  if (found == builder_.program.syntax.functions.end() || guard_ != kAlwaysTrue) unsupported();
  const Function& callee = found->second;
  const bool recurses = std::count(builder_.call_stack.begin(), builder_.call_stack.end(), &callee);
  if (recurses || arguments_then_results.size() != callee.parameters.size() + callee.results.size())
    unsupported();
  std::vector<Place> places;
  for (const Operand& argument : arguments_then_results) {
    if (argument.kind != Kind::variable) unsupported();
    places.push_back(places_[argument.index]);
  }
  Decoder(builder_, callee, std::move(places)).decode_body();
}

}  // namespace emulator
