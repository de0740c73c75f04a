#include "kernel.h"

namespace emulator {

void Kernel::append(std::string_view opcode, std::vector<Operand> given, const Term* guard,
                    uint32_t line) {
  Decoder d(opcode, given);
  Instruction instruction{.line = line};
  if (guard) {
    instruction.is_guarded = true;
    instruction.guard_is_negated = guard->is_negated;
    instruction.guard = guard->slot;
  }
  if (d.is("bra") || d.is("ret") || d.is("exit")) {
    d.take("uni");
    instruction.kind = d.is("bra") ? Instruction::kBranch : Instruction::kExit;
    if (d.is("bra")) instruction.target = d.constant(0);
  } else if (d.is("omitted")) {  // stands for the instructions that skeleton.py left out
    instruction.action = [more = d.constant(0) - 1, flops = d.constant(1)](Warp& w) {
      w.block->counters.instructions += more;
      w.block->counters.tensor_flops += flops;
      if (flops) w.note_work();
    };
  } else {
    for (const auto decode :
         {decode_integer, decode_floating, decode_conversion, decode_bulk_copy, decode_mbarrier,
          decode_transfer, decode_tensor_map, decode_collective, decode_tensor_core}) {
      if ((instruction.action = decode(d))) break;
    }
    d.require(bool(instruction.action));
    if (d.is("wgmma")) instruction.kind = Instruction::kWgmma;
    if (d.is("mov") && given[0].terms.size() + given[1].terms.size() == 2) {
      instruction.kind = Instruction::kMove;
    }
  }
  d.require(d.finished());
  for (const Operand& operand : given) {
    for (const Term& term : operand.terms) {
      d.require(!term.is_negated || d.is("vote") || d.is("bar") || d.is("barrier"));
      if (term.is_constant) constants[term.slot] = term.value;
    }
  }
  instructions.push_back(std::move(instruction));
  operands.push_back(std::move(given));
}

}  // namespace emulator
