#include "ivalue.h"

#include <ATen/core/enum_type.h>
#include <ATen/core/function_schema.h>

#include "tensor.h"
#include "workarounds/current_state.h"

namespace torchshim {
namespace {

using c10::IValue;
using c10::TypeKind;
using c10::TypePtr;

constexpr int kMaxResultDepth = 1000;

[[noreturn]] void mismatch(Cell cell, const TypePtr &type) {
  fail(TS_TYPE_ERROR, "expected ", type->annotation_str(), ", got ", describe(cell));
}

bool is_number(ts_tag tag) {
  return tag == TS_BOOL || tag == TS_INT || tag == TS_FLOAT || tag == TS_COMPLEX;
}

c10::Device parse_device(const std::string &name) {
  try {
    return c10::Device(name);
  } catch (const c10::Error &) {
    fail(TS_VALUE_ERROR, "'", name, "' is not a device, such as 'cpu' or 'cuda:0'");
  }
}

// The tracer gives sizes as tensors, so during a trace a 0-dimensional tensor counts as a number.
std::optional<at::Scalar> as_number(Converter &converter, Cell cell) {
  if (is_number(cell.tag())) {
    return converter.infer(cell).toScalar();
  }
  if (cell.tag() == TS_TENSOR && torch::jit::tracer::isTracing() && cell.tensor().dim() == 0) {
    Untraced untraced;
    return at::Tensor(cell.tensor()).item();
  }
  return std::nullopt;
}

IValue to_type(Converter &converter, Cell cell, const TypePtr &type);

IValue to_number(Converter &converter, Cell cell, const TypePtr &type) {
  if (const auto number = as_number(converter, cell)) {
    const TypeKind kind = type->kind();
    if (kind == TypeKind::NumberType || (kind == TypeKind::BoolType && number->isBoolean())) {
      return *number;
    }
    if ((kind == TypeKind::IntType || kind == TypeKind::SymIntType) && number->isIntegral(true)) {
      return number->toLong();
    }
    if (kind == TypeKind::FloatType && !number->isComplex()) {
      return number->toDouble();
    }
    if (kind == TypeKind::ComplexType) {
      return number->toComplexDouble();
    }
  }
  mismatch(cell, type);
}

IValue to_tuple(Converter &converter, Cell cell, const c10::TupleTypePtr &type) {
  if (cell.size() != type->elements().size()) {
    fail(TS_TYPE_ERROR, "expected ", type->annotation_str(), ", got ", cell.size(), " items");
  }
  std::vector<IValue> items;
  for (Cell item : cell) {
    items.push_back(to_type(converter, item, type->elements()[items.size()]));
  }
  return type->name() ? c10::ivalue::Tuple::createNamed(std::move(items), type)
                      : c10::ivalue::Tuple::create(std::move(items));
}

IValue to_union(Converter &converter, Cell cell, const TypePtr &type) {
  // A member of the value's own type wins over one that it merely converts to.
  if (!cell.is_container() && cell.tag() != TS_DTYPE) {
    if (IValue exact = converter.infer(cell); exact.type()->isSubtypeOf(*c10::unshapedType(type))) {
      return exact;
    }
  }
  for (const bool same_container : {true, false}) {
    for (const TypePtr &member : type->containedTypes()) {
      if (same_container && (member->kind() == TypeKind::TupleType) != (cell.tag() == TS_TUPLE)) {
        continue;
      }
      try {
        return to_type(converter, cell, member);
      } catch (const Error &error) {
        if (error.kind != TS_TYPE_ERROR) {
          throw;
        }
      }
    }
  }
  mismatch(cell, type);
}

IValue to_instance(Converter &converter, Cell cell, const c10::ClassTypePtr &type) {
  const auto unit = type->compilation_unit();
  if (type->is_module() || !unit) {
    mismatch(cell, type);
  }
  const auto fields = cell.pairs();
  auto object = c10::ivalue::Object::create(c10::StrongTypePtr(unit, type), type->numAttributes());
  for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
    const std::string &name = type->getAttributeName(slot);
    const auto field = std::find_if(fields.begin(), fields.end(), [&](const auto &pair) {
      return pair.first.tag() == TS_STR && pair.first.text() == name;
    });
    if (field == fields.end()) {
      fail(TS_TYPE_ERROR, "expected ", type->annotation_str(), ", got no field '", name, "'");
    }
    object->setSlot(slot, to_type(converter, field->second, type->getAttribute(slot)));
  }
  return object;
}

IValue to_object(Converter &converter, Cell cell, const TypePtr &type) {
  IValue object = converter.infer(cell);
  if (object.type()->isSubtypeOf(*type)) {
    return object;
  }
  if (object.type()->annotation_str() == type->annotation_str()) {
    fail(TS_TYPE_ERROR, "expected ", type->annotation_str(),
         ", got a namesake: every load of an archive makes types of its own");
  }
  mismatch(cell, type);
}

IValue to_enum(Converter &converter, Cell cell, const c10::EnumTypePtr &type) {
  if (is_number(cell.tag()) || cell.tag() == TS_STR) {
    const IValue given = converter.infer(cell);
    for (const auto &[name, value] : type->enumNamesValues()) {
      if (value == given) {
        return IValue(c10::make_intrusive<c10::ivalue::EnumHolder>(type, name, value));
      }
    }
  }
  mismatch(cell, type);
}

IValue to_type(Converter &converter, Cell cell, const TypePtr &type) {
  const ts_tag tag = cell.tag();
  const auto exactly = [&](ts_tag wanted) {
    if (tag != wanted) {
      mismatch(cell, type);
    }
    return converter.infer(cell);
  };
  switch (type->kind()) {
  case TypeKind::TensorType:
    return exactly(TS_TENSOR);
  case TypeKind::NoneType:
    return exactly(TS_NONE);
  case TypeKind::StringType:
    return exactly(TS_STR);
  case TypeKind::DeviceObjType:
    return parse_device(exactly(TS_STR).toStringRef());
  case TypeKind::AnyType:
    return converter.infer(cell);
  case TypeKind::ScalarTypeType:
  case TypeKind::LayoutType:
  case TypeKind::MemoryFormatType:
    return to_type(converter, cell, c10::IntType::get());
  case TypeKind::IntType:
    return tag == TS_DTYPE ? converter.infer(cell) : to_number(converter, cell, type);
  case TypeKind::SymIntType:
  case TypeKind::BoolType:
  case TypeKind::FloatType:
  case TypeKind::ComplexType:
  case TypeKind::NumberType:
    return to_number(converter, cell, type);
  case TypeKind::OptionalType:
    return tag == TS_NONE
               ? IValue()
               : to_type(converter, cell, type->expectRef<c10::OptionalType>().getElementType());
  case TypeKind::UnionType:
    return to_union(converter, cell, type);
  case TypeKind::EnumType:
    return to_enum(converter, cell, type->expect<c10::EnumType>());
  case TypeKind::TupleType:
    if (cell.is_sequence()) {
      return to_tuple(converter, cell, type->expect<c10::TupleType>());
    }
    break;
  case TypeKind::ListType:
    if (cell.is_sequence()) {
      c10::impl::GenericList list(c10::unshapedType(type->containedType(0)));
      list.reserve(cell.size());
      for (Cell item : cell) {
        list.push_back(to_type(converter, item, type->containedType(0)));
      }
      return list;
    }
    break;
  case TypeKind::DictType:
    if (tag == TS_DICT) {
      c10::impl::GenericDict dict(c10::unshapedType(type->containedType(0)),
                                  c10::unshapedType(type->containedType(1)));
      for (const auto &[key, value] : cell.pairs()) {
        dict.insert_or_assign(to_type(converter, key, type->containedType(0)),
                              to_type(converter, value, type->containedType(1)));
      }
      return dict;
    }
    break;
  case TypeKind::ClassType:
    if (tag == TS_DICT || tag == TS_INSTANCE) {
      return to_instance(converter, cell, type->expect<c10::ClassType>());
    }
    [[fallthrough]];
  case TypeKind::InterfaceType:
    if (tag == TS_HANDLE) {
      return to_object(converter, cell, type);
    }
    break;
  default:
    break;
  }
  mismatch(cell, type);
}

TypePtr type_of_all(const std::vector<IValue> &values, size_t first = 0, size_t step = 1) {
  std::vector<TypePtr> types;
  for (size_t i = first; i < values.size(); i += step) {
    types.push_back(values[i].type());
  }
  return common_type(types);
}

IValue infer_container(Converter &converter, Cell cell) {
  std::vector<IValue> items;
  for (Cell item : cell) {
    items.push_back(converter.infer(item));
  }
  if (cell.tag() == TS_TUPLE) {
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (cell.tag() == TS_LIST) {
    c10::impl::GenericList list(type_of_all(items));
    for (IValue &item : items) {
      list.push_back(std::move(item));
    }
    return list;
  }
  const TypePtr key_type = items.empty() ? c10::StringType::get() : type_of_all(items, 0, 2);
  if (!key_type->isSubtypeOf(*c10::NumberType::get()) && key_type != c10::StringType::get() &&
      key_type != c10::BoolType::get() && key_type->kind() != TypeKind::TensorType) {
    fail(TS_TYPE_ERROR, "a dict's keys must be all strings, all numbers or all tensors");
  }
  c10::impl::GenericDict dict(key_type, type_of_all(items, 1, 2));
  for (size_t i = 0; i < items.size(); i += 2) {
    dict.insert_or_assign(items[i], items[i + 1]);
  }
  return dict;
}

struct Writer {
  void write(const IValue &value, int depth) {
    if (depth > kMaxResultDepth) {
      fail(TS_VALUE_ERROR, "the result is nested more than ", kMaxResultDepth, " levels deep");
    }
    if (value.isTensor()) {
      reply.add(value.toTensor());
    } else if (value.isNone()) {
      reply.none();
    } else if (value.isBool()) {
      reply.add(value.toBool());
    } else if (value.isInt()) {
      reply.add(value.toInt());
    } else if (value.isDouble()) {
      reply.add(value.toDouble());
    } else if (value.isComplexDouble()) {
      reply.add(value.toComplexDouble());
    } else if (value.isString()) {
      reply.add(value.toStringRef());
    } else if (value.isDevice()) {
      reply.add(value.toDevice().str());
    } else if (value.isEnum()) {
      write(value.toEnumHolder()->value(), depth);
    } else if (value.isFuture()) {
      value.toFuture()->waitAndThrow();
      write(value.toFuture()->value(), depth + 1);
    } else if (value.isObject()) {
      reply.add(std::make_unique<ts_object>(ObjectRef(value.toObject(), lock)));
    } else if (value.isTuple()) {
      write_field_names(*value.toTupleRef().type());
      write_items(TS_TUPLE, value.toTupleRef().elements().asArrayRef(), depth);
    } else if (value.isList()) {
      write_items(TS_LIST, value.toListRef(), depth);
    } else if (value.isGenericDict()) {
      const auto dict = value.toGenericDict();
      reply.open(TS_DICT, 2 * dict.size());
      for (const auto &entry : dict) {
        write(entry.key(), depth + 1);
        write(entry.value(), depth + 1);
      }
    } else {
      fail(TS_TYPE_ERROR, "a TorchScript ", value.tagKind(), " has no Python form");
    }
  }

  void write_field_names(const c10::TupleType &type) {
    if (type.name() && type.schema()) {
      reply.open(TS_NAMED_TUPLE, 3).add(type.name()->name());
      reply.open(TS_TUPLE, type.schema()->arguments().size());
      for (const c10::Argument &field : type.schema()->arguments()) {
        reply.add(field.name());
      }
    }
  }

  void write_items(ts_tag container, c10::ArrayRef<IValue> items, int depth) {
    reply.open(container, items.size());
    for (const IValue &item : items) {
      write(item, depth + 1);
    }
  }

  Reply &reply;
  const std::shared_ptr<StateLock> &lock;
};

} // namespace

IValue Converter::convert(Cell cell, const TypePtr &type, const char *role,
                          const std::string &name) {
  try {
    return to_type(*this, cell, type);
  } catch (const Error &error) {
    fail(error.kind, role, " '", name, "': ", error.what());
  }
}

IValue Converter::infer(Cell cell) {
  switch (cell.tag()) {
  case TS_NONE:
    return {};
  case TS_BOOL:
    return cell.integer() != 0;
  case TS_INT:
    return cell.integer();
  case TS_FLOAT:
    return cell.real();
  case TS_COMPLEX:
    return c10::complex<double>(cell.real(), cell.imaginary());
  case TS_STR:
    return cell.text();
  case TS_DTYPE:
    return static_cast<int64_t>(cell.dtype());
  case TS_TENSOR: {
    at::TensorBase tensor = cell.tensor();
    require_backed(tensor);
    return tensor;
  }
  case TS_TUPLE:
  case TS_LIST:
  case TS_DICT:
    return infer_container(*this, cell);
  case TS_HANDLE:
    if (auto *object = dynamic_cast<ts_object *>(&cell.handle())) {
      locks.push_back(object->lock);
      return object->object;
    }
    [[fallthrough]];
  default:
    fail(TS_TYPE_ERROR, describe(cell), " is not a TorchScript value");
  }
}

TypePtr common_type(const std::vector<TypePtr> &types) {
  TypePtr common = types.empty() ? c10::TensorType::get() : c10::unshapedType(types.front());
  for (const TypePtr &type : types) {
    common = c10::unifyTypes(common, c10::unshapedType(type)).value_or(c10::AnyType::get());
  }
  return common;
}

std::string describe(Cell cell) {
  if (cell.tag() == TS_HANDLE) {
    const auto *object = dynamic_cast<ts_object *>(&cell.handle());
    return object ? object->object->type()->annotation_str() : kind_name(cell.handle().kind);
  }
  static const std::unordered_map<ts_tag, const char *> names{
      {TS_NONE, "None"},       {TS_BOOL, "bool"}, {TS_INT, "int"},      {TS_FLOAT, "float"},
      {TS_COMPLEX, "complex"}, {TS_STR, "str"},   {TS_DTYPE, "dtype"},  {TS_TUPLE, "tuple"},
      {TS_LIST, "list"},       {TS_DICT, "dict"}, {TS_TENSOR, "Tensor"}};
  const auto name = names.find(cell.tag());
  return name == names.end() ? "a Python object" : name->second;
}

std::optional<c10::Device> optional_device(Cell cell) {
  return cell.tag() == TS_NONE ? std::nullopt : std::optional(parse_device(cell.text()));
}

void write_value(Reply &reply, const IValue &value, const std::shared_ptr<StateLock> &lock) {
  Writer{reply, lock}.write(value, 0);
}

} // namespace torchshim
