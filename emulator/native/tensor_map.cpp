// Reads tensor maps for TMA, and runs tensormap.replace and its fences.

#include "decoder.h"

namespace emulator {
namespace {

constexpr int kMapBytes = 128;

// By format, which PTX numbers as it does tensormap.replace's .elemtype.
constexpr Type kFormats[] = {{'u', 8},  {'u', 16}, {'u', 32}, {'s', 32}, {'u', 64}, {'s', 64},
                             {'h', 16}, {'f', 32}, {'f', 32}, {'f', 64}, {'B', 16}};

void check_alignment(int lane, uint64_t address) {
  if (address % 64) {
    fail(Check::kAccess, lane, "names a tensor map at the misaligned address ", Hex{address});
  }
}

// Calls `change` on a map in global memory. It counts as a write of the bytes that hold the fields.
template <typename Change>
void update_map(Warp& w, int lane, uint64_t address, Change change) {
  check_alignment(lane, address);
  w.block->global.peek(lane, address, kMapBytes);
  for (size_t done = 0; done < sizeof(TensorMap); done += 16) {
    w.block->global.access(w.access(Use::kWrite, lane), address + done, 16);
  }
  change(*reinterpret_cast<TensorMap*>(address));
  w.block->map_changes[address] = {w.index, false};
}

Action replace(Decoder& d) {
  enum { kAddress, kSize, kStride };
  const int field = d.take_one({"global_address", "global_dim", "global_stride"});
  for (const char* word : {"replace", "tile", "global", "b1024"}) d.require(d.take(word));
  d.require(field >= 0 && d.take(field == kSize ? "b32" : "b64"));
  const int axis = field == kAddress ? 0 : d.constant(1) + (field == kStride);
  d.require(axis >= (field == kStride) && axis < 5);
  return [=, at = d.address(0), given = d.slot(d.count() - 1)](Warp& w) {
    for_each_lane(w.active, [&](int l) {
      const uint64_t value = field == kSize ? w.get(given, l) : w.get<uint64_t>(given, l);
      if (field == kSize ? !value : value % 16 || (field == kStride && value >> 40)) {
        fail(Check::kUndefined, l, "gives a tensor map the forbidden ",
             std::array{"address ", "size ", "stride "}[field], value);
      }
      update_map(w, l, at.of(w, l), [&](TensorMap& map) {
        if (field == kAddress) map.base = value;
        if (field == kSize) map.last_index[axis] = value - 1;
        if (field == kStride) map.set_stride(axis, value);
      });
    });
  };
}

Action fence(Decoder& d) {
  d.require(d.take("proxy") && d.take_one({"cta", "cluster", "gpu", "sys"}) >= 0);
  if (d.take("release")) {
    return [](Warp& w) {
      for (auto& [_, change] : w.block->map_changes) change.is_released |= change.warp == w.index;
    };
  }
  d.require(d.take("acquire") && d.constant(1) == kMapBytes);
  return [at = d.address(0)](Warp& w) {
    MapChanges& changes = w.block->map_changes;
    for_each_lane(w.active, [&](int l) {
      const auto found = changes.find(at.of(w, l));
      if (found != changes.end() && found->second.is_released) changes.erase(found);
    });
  };
}

}  // namespace

TensorMap read_map(Warp& w, int lane, uint64_t address, int rank) {
  check_alignment(lane, address);
  const Span parameters = w.block->parameters;
  const uint64_t offset = address - window(Space::kParameter);
  const bool is_parameter = offset < parameters.size && offset + kMapBytes <= parameters.size;
  TensorMap map;
  std::memcpy(&map,
              is_parameter ? reinterpret_cast<const uint8_t*>(parameters.start + offset)
                           : w.block->global.peek(lane, address, kMapBytes),
              sizeof map);
  if (w.block->map_changes.contains(address)) {
    fail(Check::kAsync, lane, "uses a tensor map that tensormap.replace changed, with no release ",
         "and acquire by fence.proxy.tensormap between the two");
  }
  if (map.version != 1 || map.zero || !map.base) {
    fail(Check::kUndefined, lane, "names no encoded tensor map");
  }
  if (map.is_im2col || map.interleave || map.rounds_to_tf32 || map.element_strides ||
      map.format >= std::size(kFormats)) {
    fail(Check::kUnsupported, lane, "names a tensor map of a kind that is not emulated");
  }
  if (map.rank() != rank) {
    fail(Check::kUndefined, lane, "gives ", rank, " coordinates to a tensor map of rank ",
         map.rank());
  }
  return map;
}

Type element_type(const TensorMap& map) { return kFormats[map.format]; }

Action decode_tensor_map(Decoder& d) {
  if (d.is("tensormap")) return replace(d);
  if (d.is("fence") && d.take("tensormap::generic")) return fence(d);
  return {};
}

}  // namespace emulator
