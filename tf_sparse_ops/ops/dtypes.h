// The dtypes that the ops take. Op definitions and kernel registrations share these lists.
#pragma once

#include <string>
#include <vector>

#include "tensorflow/core/framework/types.h"

namespace tso {

using DataTypes = std::vector<tensorflow::DataType>;

// What the rules update.
inline DataTypes FloatTypes() {
  using namespace tensorflow;
  return {DT_HALF, DT_BFLOAT16, DT_FLOAT, DT_DOUBLE};
}

// What can be added to.
inline DataTypes NumberTypes() {
  using namespace tensorflow;
  DataTypes types = FloatTypes();
  types.insert(types.end(), {DT_COMPLEX64, DT_COMPLEX128, DT_INT8, DT_INT16, DT_INT32, DT_INT64,
                             DT_UINT8, DT_UINT16, DT_UINT32, DT_UINT64});
  return types;
}

// What can be read and set.
inline DataTypes StoredTypes() {
  DataTypes types = NumberTypes();
  types.push_back(tensorflow::DT_BOOL);
  return types;
}

// The declaration of the attribute `name`, which takes one of `types`.
inline std::string TypeAttr(const std::string& name, const DataTypes& types) {
  std::string list;
  for (auto type : types) list += (list.empty() ? "" : ", ") + tensorflow::DataTypeString(type);
  return name + ": {" + list + "}";
}

}  // namespace tso
