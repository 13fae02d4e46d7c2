// Logic, shifts, and operations on bit fields.
#include "instructions/decoder.h"
#include "instructions/lanewise.h"

namespace emulator {
namespace {

template <class T>
constexpr uint32_t kBits = 8 * sizeof(T);

constexpr auto bit_and = [](auto a, auto b) { return a & b; };
constexpr auto bit_or = [](auto a, auto b) { return a | b; };
constexpr auto bit_xor = [](auto a, auto b) { return a ^ b; };
constexpr auto bit_not = [](auto a) { return ~a; };

constexpr auto shift_left = [](auto a, uint32_t count) {
  return count < kBits<decltype(a)> ? a << (count & (kBits<decltype(a)> - 1)) : 0;
};
constexpr auto shift_right = [](auto a, uint32_t count) {
  using T = decltype(a);
  const T shifted = a >> std::min(count, kBits<T> - 1);
  return count < kBits<T> || std::is_signed_v<T> ? shifted : T(0);
};

uint64_t low_ones(uint32_t count) { return count >= 64 ? ~uint64_t(0) : (uint64_t(1) << count) - 1; }

constexpr auto extract_field = [](auto a, uint8_t position, uint8_t length) {
  using T = decltype(a);
  const uint64_t field = uint64_t(shift_right(a, position)) & low_ones(length);
  const bool negative = std::is_signed_v<T> && length > 0 && (shift_right(a, position + length - 1) & 1);
  return negative ? field | ~low_ones(length) : field;
};
constexpr auto insert_field = [](auto field, auto into, uint8_t position, uint8_t length) {
  const uint64_t place = shift_left(low_ones(length), position);
  return (into & ~place) | (shift_left(uint64_t(field), position) & place);
};

constexpr auto count_ones = [](auto a) { return __builtin_popcountll(a); };
constexpr auto leading_zeros = [](auto a) {
  return a ? __builtin_clzll(a) + kBits<decltype(a)> - 64 : kBits<decltype(a)>;
};
constexpr auto reverse_bits = [](auto a) {
  decltype(a) reversed = 0;
  for (uint32_t bit = 0; bit < kBits<decltype(a)>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
  return reversed;
};
// The highest bit that differs from the sign, or the shift that would bring it to the top.
constexpr auto find_highest = [](auto a, bool as_shift) {
  using T = decltype(a);
  const std::make_unsigned_t<T> magnitude = std::is_signed_v<T> && a <= 0 && a != 0 ? ~a : a;
  return magnitude == 0 ? ~0u : as_shift ? leading_zeros(magnitude) : kBits<T> - 1 - leading_zeros(magnitude);
};

uint32_t look_up_bits(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int place = 0; place < 4; ++place, selectors >>= 4) {
    const uint8_t byte = bytes >> 8 * (selectors & 7);
    result |= uint32_t(selectors & 8 ? uint8_t(int8_t(byte) >> 7) : byte) << 8 * place;
  }
  return result;
}

uint32_t dot_of_signed_bytes(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}

uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t count, bool left, bool clamps) {
  const uint64_t both = uint64_t(high) << 32 | low;
  count = clamps ? std::min(count, 32u) : count & 31;
  return left ? both << count >> 32 : both >> count;
}

template <auto& kFunction, int kSources>
void execute_on_predicates(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Slot* const slots = instruction.operands.data();
  if constexpr (kSources == 1) {
    write_predicate(warp, slots[0], lanes, kFunction(warp.predicate(slots[1])));
  } else {
    write_predicate(warp, slots[0], lanes, kFunction(warp.predicate(slots[1]), warp.predicate(slots[2])));
  }
}

template <auto& kFunction, int kSources>
void decode_logic(Decoder& decoder) {
  const Type type = decoder.take_type();
  const Handler handler =
      type == Type::pred ? execute_on_predicates<kFunction, kSources>
                         : for_bits(type, [](auto t) { return uniform<kFunction, decltype(t), kSources>; });
  decoder.emit_typed(handler, type, std::vector(kSources, type));
}

void decode_shl(Decoder& decoder) {
  const Type type = decoder.take_type();
  const auto choose = [](auto t) { return lanewise<shift_left, decltype(t), decltype(t), uint32_t>; };
  decoder.emit_typed(for_bits(type, choose), type, {type, Type::u32});
}

void decode_shr(Decoder& decoder) {
  const Type type = decoder.take_type();
  const auto choose = [](auto t) { return lanewise<shift_right, decltype(t), decltype(t), uint32_t>; };
  decoder.emit_typed(for_integer(type, choose), type, {type, Type::u32});
}

void decode_bfe(Decoder& decoder) {
  const Type type = decoder.take_type();
  const auto choose = [](auto t) {
    return lanewise<extract_field, decltype(t), decltype(t), uint8_t, uint8_t>;
  };
  decoder.emit_typed(for_integer(type, choose), type, {type, Type::u32, Type::u32});
}

void decode_bfi(Decoder& decoder) {
  const Type type = decoder.take_type();
  const auto choose = [](auto t) {
    return lanewise<insert_field, decltype(t), decltype(t), decltype(t), uint8_t, uint8_t>;
  };
  decoder.emit_typed(for_bits(type, choose), type, {type, type, Type::u32, Type::u32});
}

template <auto& kFunction>
void decode_count(Decoder& decoder) {
  const Type type = decoder.take_type();
  decoder.emit_typed(for_bits(type, [](auto t) { return lanewise<kFunction, uint32_t, decltype(t)>; }),
                     Type::u32, {type});
}

void decode_brev(Decoder& decoder) {
  const Type type = decoder.take_type();
  decoder.emit_typed(for_bits(type, [](auto t) { return uniform<reverse_bits, decltype(t), 1>; }), type,
                     {type});
}

void decode_bfind(Decoder& decoder) {
  const Type type = decoder.take_type();
  const Handler handler =
      for_integer(type, [](auto t) { return lanewise<find_highest, uint32_t, decltype(t), bool>; });
  const Slot as_shift = decoder.constant(decoder.take("shiftamt"), Type::pred);
  decoder.emit_typed(handler, Type::u32, {type}).operands.push_back(as_shift);
}

void decode_lop3(Decoder& decoder) {
  const Type type = decoder.take_type();
  decoder.emit_typed(lanewise<look_up_bits, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t>, type,
                     std::vector(4, type));
}

void decode_prmt(Decoder& decoder) {
  const Type type = decoder.take_type();
  decoder.emit_typed(uniform<permute_bytes, uint32_t, 3>, type, {type, type, type});
}

void decode_dp4a(Decoder& decoder) {
  decoder.take("s32"), decoder.take("s32");  // An unsigned form is left over, and so refused.
  decoder.emit_typed(uniform<dot_of_signed_bytes, uint32_t, 3>, Type::s32, {Type::s32, Type::s32, Type::s32});
}

void decode_shf(Decoder& decoder) {
  const Type type = decoder.take_type();
  const Slot left = decoder.constant(decoder.take_one_of({"l", "r"}) == 0, Type::pred);
  const Slot clamps = decoder.constant(decoder.take_one_of({"clamp", "wrap"}) == 0, Type::pred);
  const Handler handler = lanewise<funnel_shift, uint32_t, uint32_t, uint32_t, uint32_t, bool, bool>;
  std::vector<Slot>& slots = decoder.emit_typed(handler, type, {type, type, type}).operands;
  slots.insert(slots.end(), {left, clamps});
}

}  // namespace

OpcodeTable bit_opcodes() {
  return {
      {"and", decode_logic<bit_and, 2>},
      {"or", decode_logic<bit_or, 2>},
      {"xor", decode_logic<bit_xor, 2>},
      {"not", decode_logic<bit_not, 1>},
      {"shl", decode_shl},
      {"shr", decode_shr},
      {"shf", decode_shf},
      {"bfe", decode_bfe},
      {"bfi", decode_bfi},
      {"popc", decode_count<count_ones>},
      {"clz", decode_count<leading_zeros>},
      {"brev", decode_brev},
      {"bfind", decode_bfind},
      {"lop3", decode_lop3},
      {"prmt", decode_prmt},
      {"dp4a", decode_dp4a},
  };
}

}  // namespace emulator
