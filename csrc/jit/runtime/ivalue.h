// Converts between cells and IValues.
#pragma once

#include "object.h"

namespace torchshim {

struct Converter {
  // Converts to the declared type, or raises a TypeError that starts with "<role> '<name>'".
  c10::IValue convert(Cell cell, const c10::TypePtr &type, const char *role,
                      const std::string &name);
  // Converts where no type is declared.
  c10::IValue infer(Cell cell);

  // The locks of the objects that were converted.
  StateLocks locks;
};

// The type that holds each of `types`: Tensor for none, and Any for a mix.
c10::TypePtr common_type(const std::vector<c10::TypePtr> &types);

// Copies tensors as leaves. Objects, tensors and storages that were shared are shared in the copy.
// `copies` maps values to copies that already exist.
c10::IValue deep_copy(const c10::IValue &value, c10::IValue::HashIdentityIValueMap copies = {});

// The name of a cell's type, for an error message.
std::string describe(Cell cell);

std::optional<c10::Device> optional_device(Cell cell);

// Objects in the value share `lock`, or get their own if it is null.
void write_value(Reply &reply, const c10::IValue &value, const std::shared_ptr<StateLock> &lock);

} // namespace torchshim
