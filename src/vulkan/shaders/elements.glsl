// Reading and writing values of any type, a chunk of eight at a time.
//
// Reading has two halves, so that other work can hide its latency: `fetch` only starts the loads,
// and `decode` is the first to touch their results. No fetch may stand under a condition: the
// driver's compiler would wait for the load where the branches meet.

struct Chunk {
  vec4 low;
  vec4 high;
};

Chunk scaled(Chunk values, float factor) {
  return Chunk(factor * values.low, factor * values.high);
}

/// A chunk as memory holds it. All zeros decodes to zeros in every type.
struct Raw {
  uvec4 first;
  uvec4 second;
};
const Raw kZeros = Raw(uvec4(0), uvec4(0));

bool is_narrow(int dtype) { return kFloat8 <= dtype && dtype <= kInt4Pair; }
bool is_block(int dtype) { return dtype >= kQ80; }

/// It then decodes to zeros. A block needs to lose only its scale and minimum.
Raw erased_if(bool condition, Raw raw, int dtype) {
  const uint kept = condition ? 0 : ~0u;
  return Raw(is_block(dtype) ? raw.first : raw.first & kept, raw.second & kept);
}

uint load_short(uint64_t address) { return uint(Short(address).value); }

vec2 widen_pair(uint pair, int dtype) {
  if (dtype == kFloat16) return unpackHalf2x16(pair);
  return uintBitsToFloat(uvec2(pair << 16, pair & 0xffff0000u));
}

float load_float(uint64_t address, int dtype) {
  if (dtype == kFloat32) return uintBitsToFloat(Word(address).value);
  return widen_pair(load_short(address), dtype).x;
}

/// A short load would be widened at once. So this takes the aligned word, and the float's offset.
uvec2 fetch_float(uint64_t address) {
  const uint skew = uint(address) & 2;
  return uvec2(Word(address - skew).value, skew);
}

float decode_float(uvec2 fetched, int dtype) {
  if (dtype == kFloat32) return uintBitsToFloat(fetched.x);
  return widen_pair(fetched.x >> 8 * fetched.y, dtype).x;
}

// A block of ggml's holds 32 values: a float16 scale, in some types a float16 minimum and a word of
// fifth bits, and then the integers. Values 16 apart share a byte, but in q8_0.

bool has_minimum(int dtype) { return dtype == kQ41 || dtype == kQ51; }
bool has_fifth_bits(int dtype) { return dtype == kQ50 || dtype == kQ51; }

uint fifth_bits_offset(int dtype) { return has_minimum(dtype) ? 4 : 2; }
uint header_bytes(int dtype) { return fifth_bits_offset(dtype) + (has_fifth_bits(dtype) ? 4 : 0); }

/// Blocks are aligned to two bytes only. So this loads the aligned words that hold each field, and
/// keeps how far past such a word the block starts. `offset` is a multiple of 4.
Raw fetch_from_block(uint64_t block, int64_t offset, uint quarter, int dtype) {
  const uint skew = uint(block) & 2;
  const uint64_t words = block - skew;  // A mask would crash lavapipe at 16 lanes.
  const uint integers = skew + header_bytes(dtype) + 8 * (dtype == kQ80 ? quarter : quarter & 1);
  const uint64_t last = words + (integers + 6 & ~3) + offset;
  Raw raw = kZeros;
  raw.first = uvec4(Word(last - 8).value, Word(last - 4).value, Word(last).value, skew);
  raw.second.x = Word(words + offset).value;
  if (has_minimum(dtype)) raw.second.y = Word(words + 2 * skew + offset).value;
  if (has_fifth_bits(dtype))
    raw.second.z = Word(words + (skew + fifth_bits_offset(dtype) + quarter & ~3) + offset).value;
  return raw;
}

/// Values `8 * chunk` on of the row of `size` values at `row + offset`. A loop that changes only
/// `offset` works out the rest once. `dense` promises that the whole chunk is there, and aligned.
Raw fetch(uint64_t row, int64_t offset, int chunk, int size, int dtype, int dim_stride,
          bool dense) {
  if (!dense) {
    row += offset;
    offset = 0;
  }
  if (is_block(dtype))
    return fetch_from_block(advanced(row, chunk >> 2, dim_stride), offset, chunk & 3, dtype);
  Raw raw = kZeros;
  const int bits = dtype == kFloat32 ? 32 : dtype == kInt4Pair ? 4 : is_narrow(dtype) ? 8 : 16;
  if (dense) {
    const uint64_t address = row + uint(chunk * bits) + offset;
    if (bits == 4) raw.first.x = Word(address).value;
    if (bits == 8) raw.first.xy = TwoWords(address).value;
    if (bits >= 16) raw.first = FourWords(address).value;
    if (bits == 32) raw.second = FourWords(address + 16).value;
    return raw;
  }
  UNROLLED (i, kChunk) {
    const int dim = chunk * kChunk + i;
    if (i * bits % 8 != 0) continue;
    const uint64_t address = advanced(row, min(dim, size - 1) >> (bits == 4 ? 1 : 0), dim_stride);
    const uint loaded = bits == 32   ? Word(address).value
                        : bits == 16 ? load_short(address)
                                     : uint(Byte(address).value);
    const uint element = dim < size ? loaded : 0;
    const int word = i * bits / 32;
    if (word < 4) raw.first[word & 3] |= element << (i * bits % 32);
    if (word >= 4) raw.second[word & 3] = element;
  }
  return raw;
}

/// The `mask`ed bits of each byte, with `flip` toggled, less `zero`. Digits that are put into a
/// float's low end need no conversion, which is slow.
vec4 centred(uint bytes, uint mask, uint flip, float zero) {
  const uvec4 shifts = uvec2(0, 8).xyxy;
  const vec4 base = vec2(1 << 23, 1 << 15).xyxy;
  // NVIDIA masks and toggles in one instruction, unless the compiler knows both operands.
  const uvec4 toggled = floatBitsToUint(base) | uvec4(flip) << shifts | uint(params.splits) >> 31;
  const uvec4 digits = uvec2(bytes, bytes >> 16).xxyy & uvec4(mask) << shifts;
  precise vec4 values = uintBitsToFloat(digits ^ toggled) - (base + zero);
  return values;
}

/// Takes the low four bits of each byte to iq4_nl's level plus 128.
uint iq4_levels(uint codes) {
  const uvec4 table = uvec4(0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5);
  uint levels = 0;
  UNROLLED (i, 4) {
    const uint code = codes >> 8 * i;
    const uvec2 half_table = (code & 8) == 0 ? table.xy : table.zw;
    levels |= ((code & 4) == 0 ? half_table.x : half_table.y) >> 8 * (code & 3) << 24 >> 24 - 8 * i;
  }
  return levels;
}

/// A chunk before its scale, which may cost less to apply to a product.
struct Levels {
  Chunk values;
  float scale;
};

Levels block_levels(Raw raw, int chunk, int dtype) {
  const uint skew = raw.first.w;
  const uint shift =
      (skew == (header_bytes(dtype) & 2) ? 32 : 16) + (dtype == kQ80 ? 0 : 2 * (chunk & 2));
  // `packUint2x32` would crash lavapipe at 16 lanes.
  uvec2 bytes = uvec2((u64vec2(raw.first.yz) << 32 | u64vec2(raw.first.xy)) >> shift);
  if (has_fifth_bits(dtype)) {
    const uint bits = raw.second.z >> 8 * (skew + fifth_bits_offset(dtype) + chunk & 3);
    // The product puts bit i at bit 4 of byte i.
    bytes = bytes & 0x0f0f0f0fu | (uvec2(bits, bits >> 4) & 15) * 0x02040810u & 0x10101010u;
  }
  if (dtype == kIq4Nl) bytes = uvec2(iq4_levels(bytes.x), iq4_levels(bytes.y));
  const uint mask = dtype == kQ40 || dtype == kQ41 ? 0x0f : 0xff;
  const uint flip = dtype == kQ80 ? 0x80 : 0;
  const float zero = has_minimum(dtype) ? 0 : dtype == kQ40 ? 8 : dtype == kQ50 ? 16 : 128;
  const float scale = unpackHalf2x16(raw.second.x >> 8 * skew).x;
  const Chunk levels =
      Chunk(centred(bytes.x, mask, flip, zero), centred(bytes.y, mask, flip, zero));
  if (!has_minimum(dtype)) return Levels(levels, scale);
  const float minimum = unpackHalf2x16(raw.second.y >> 16 - 8 * skew).x;
  return Levels(Chunk(scale * levels.low + minimum, scale * levels.high + minimum), 1);
}

vec4 widen_float8(uint bytes) {
  const uvec4 each = uvec4(bytes) >> uvec4(0, 8, 16, 24);
  const uvec4 digits = each & 0x7f;
  vec4 size = mix(uintBitsToFloat(digits + (120 << 3) << 20), vec4(digits) / 512,
                  lessThan(digits, uvec4(8)));
  size = mix(size, uintBitsToFloat(uvec4(0x7fc00000)), equal(digits, uvec4(0x7f)));
  return uintBitsToFloat(floatBitsToUint(size) | (each & 0x80) << 24);
}

/// A narrow type's scale is `raw.second.x`.
Levels levels_in(Raw raw, int chunk, int dtype) {
  if (is_block(dtype)) return block_levels(raw, chunk, dtype);
  const uvec4 words = raw.first;
  if (dtype == kFloat32)
    return Levels(Chunk(uintBitsToFloat(words), uintBitsToFloat(raw.second)), 1);
  if (!is_narrow(dtype)) {
    return Levels(Chunk(vec4(widen_pair(words.x, dtype), widen_pair(words.y, dtype)),
                        vec4(widen_pair(words.z, dtype), widen_pair(words.w, dtype))),
                  1);
  }
  Chunk values;
  if (dtype == kFloat8) {
    values = Chunk(widen_float8(words.x), widen_float8(words.y));
  } else if (dtype == kInt8) {
    values = Chunk(centred(words.x, 0xff, 0x80, 128), centred(words.y, 0xff, 0x80, 128));
  } else {
    const vec4 even = centred(words.x, 0x0f, 8, 8);
    const vec4 odd = centred(words.x >> 4, 0x0f, 8, 8);
    values = Chunk(vec4(even.xy, odd.xy).xzyw, vec4(even.zw, odd.zw).xzyw);
  }
  return Levels(values, uintBitsToFloat(raw.second.x));
}

Chunk decode(Raw raw, int chunk, int dtype) {
  const Levels levels = levels_in(raw, chunk, dtype);
  return is_block(dtype) || is_narrow(dtype) ? scaled(levels.values, levels.scale) : levels.values;
}

/// To nearest, and ties to even. `packHalf2x16` may flush subnormals.
uvec4 narrow(vec4 values, int dtype) {
  const uvec4 bits = floatBitsToUint(values);
  const uvec4 size = bits & 0x7fffffff;
  const bvec4 is_nan = greaterThan(size, uvec4(0x7f800000));
  if (dtype == kBFloat16) return mix(bits + 0x7fff + (bits >> 16 & 1) >> 16, uvec4(0x7fc0), is_nan);
  const uvec4 normal = min(size - (112 << 23) + 0xfff + (size >> 13 & 1) >> 13, 0x7c00);
  const uvec4 subnormal = uvec4(roundEven(abs(values) * float(1 << 24)));
  const uvec4 number = mix(normal, subnormal, lessThan(size, uvec4(113 << 23)));
  return bits >> 16 & 0x8000 | mix(number, uvec4(0x7e00), is_nan);
}

/// Writes those of four values that lie inside a row of `size`. With four to a lane, a subgroup's
/// stores leave no gaps.
void store(View view, uint64_t row, int dim, int size, vec4 values) {
  const int bytes = view.dtype == kFloat32 ? 4 : 2;
  const uint64_t address = advanced(row, dim, view.dim_stride);
  const bool is_whole =
      dim + 4 <= size && view.dim_stride == bytes && (uint(address) & 4 * bytes - 1) == 0;
  if (is_whole && bytes == 4) {
    FourWords(address).value = floatBitsToUint(values);
    return;
  }
  const uvec4 bits = bytes == 4 ? floatBitsToUint(values) : narrow(values, view.dtype);
  if (is_whole) {
    TwoWords(address).value = bits.xz | bits.yw << 16;
    return;
  }
  UNROLLED (i, 4) {
    if (dim + i >= size) continue;
    const uint64_t element = advanced(address, i, view.dim_stride);
    if (bytes == 4) Word(element).value = bits[i];
    if (bytes == 2) Short(element).value = uint16_t(bits[i]);
  }
}
