// The kernels of a key map, and those that replace the rows of a delta. They need a CPU.
#include "tf_sparse_ops/cpu/grouping.h"
#include "tf_sparse_ops/cpu/key_map.h"
#include "tf_sparse_ops/kernels/slice_kernel.h"
#include "tf_sparse_ops/kernels/variables.h"
#include "tf_sparse_ops/kernels/words.h"

namespace tso {
namespace {

using cpu::KeyMap;
using cpu::Words;

absl::Status ReadSizes(OpKernelConstruction* context, cpu::KeyMapSpec* spec) {
  TF_RETURN_IF_ERROR(context->GetAttr("capacity", &spec->capacity));
  return context->GetAttr("waiting", &spec->waiting);
}

absl::Status ReadEvict(OpKernelConstruction* context, cpu::KeyMapSpec* spec) {
  std::string evict;
  TF_RETURN_IF_ERROR(context->GetAttr("evict", &evict));
  spec->evict = FindWord("none lru lfu", evict);
  return absl::OkStatus();
}

// `stored` is the tensor of the map's variable, which must be locked.
absl::Status Open(const cpu::KeyMapSpec& spec, Tensor& stored, bool writes, Device& device,
                  KeyMap* map) {
  Words state;
  TF_RETURN_IF_ERROR(CheckDType("key_map", stored.dtype(), tensorflow::DT_INT64));
  if (writes) TF_RETURN_IF_ERROR(device.Unshare(&stored));
  TF_RETURN_IF_ERROR(ToWords("key_map", stored, &state));
  return ToAbsl(map->Open(spec, state));
}

class KeyMapKernel : public DeviceKernel {
 public:
  explicit KeyMapKernel(OpKernelConstruction* context, bool writes = true)
      : DeviceKernel(context), writes_(writes) {
    OP_REQUIRES_OK(context, ReadSizes(context, &spec_));
  }

  absl::Status Run(OpKernelContext* context, Device& device) final {
    LockedVariables variables("key_map", /*exclusive=*/writes_);
    TF_RETURN_IF_ERROR(variables.Lock(context, 1));
    KeyMap map;
    TF_RETURN_IF_ERROR(Open(spec_, variables[0], writes_, device, &map));
    return RunOn(map, context);
  }

 protected:
  virtual absl::Status RunOn(KeyMap& map, OpKernelContext* context) = 0;

  cpu::KeyMapSpec spec_;

 private:
  const bool writes_;
};

class Find : public KeyMapKernel {
 public:
  explicit Find(OpKernelConstruction* context) : KeyMapKernel(context, /*writes=*/false) {}

  absl::Status RunOn(KeyMap& map, OpKernelContext* context) override {
    Words keys, rows;
    TF_RETURN_IF_ERROR(ToWords("keys", context->input(1), &keys));
    TF_RETURN_IF_ERROR(Output(context, 0, {keys.count}, &rows));
    map.Find(keys, rows, IntraOpThreads(context));
    return absl::OkStatus();
  }
};

class Admit : public KeyMapKernel {
 public:
  explicit Admit(OpKernelConstruction* context) : KeyMapKernel(context) {
    bool hold, mask_zero;
    OP_REQUIRES_OK(context, context->GetAttr("min_count", &spec_.min_count));
    OP_REQUIRES_OK(context, ReadEvict(context, &spec_));
    OP_REQUIRES_OK(context, context->GetAttr("mask_zero", &mask_zero));
    OP_REQUIRES_OK(context, context->GetAttr("hold", &hold));
    OP_REQUIRES_OK(context, context->GetAttr("grace", &spec_.grace));
    spec_.mask_zero = mask_zero;
    spec_.hold = hold;
  }

  absl::Status RunOn(KeyMap& map, OpKernelContext* context) override {
    Words keys, rows, fresh, count;
    TF_RETURN_IF_ERROR(ToWords("keys", context->input(1), &keys));
    TF_RETURN_IF_ERROR(Output(context, 0, {keys.count}, &rows));
    TF_RETURN_IF_ERROR(Output(context, 1, {keys.count}, &fresh));
    TF_RETURN_IF_ERROR(Output(context, 2, {}, &count));
    return ToAbsl(map.Admit(keys, rows, fresh, count.data, IntraOpThreads(context)));
  }
};

class TakeRenewed : public KeyMapKernel {
 public:
  explicit TakeRenewed(OpKernelConstruction* context) : KeyMapKernel(context) {}

  absl::Status RunOn(KeyMap& map, OpKernelContext* context) override {
    Words rows;
    TF_RETURN_IF_ERROR(CheckShape("release", context->input(1), {}, "a scalar"));
    TF_RETURN_IF_ERROR(Output(context, 0, {map.Renewed()}, &rows));
    map.TakeRenewed(rows, *static_cast<const bool*>(context->input(1).data()));
    return absl::OkStatus();
  }
};

class Place : public KeyMapKernel {
 public:
  explicit Place(OpKernelConstruction* context) : KeyMapKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("in_waiting_list", &in_waiting_list_));
  }

  absl::Status RunOn(KeyMap& map, OpKernelContext* context) override {
    Words rows, keys, scores;
    TF_RETURN_IF_ERROR(ToWords("rows", context->input(1), &rows));
    TF_RETURN_IF_ERROR(ToWords("keys", context->input(2), &keys));
    TF_RETURN_IF_ERROR(ToWords("scores", context->input(3), &scores));
    return ToAbsl(map.Place(rows, keys, scores, in_waiting_list_));
  }

 private:
  bool in_waiting_list_;
};

class Remove : public KeyMapKernel {
 public:
  explicit Remove(OpKernelConstruction* context) : KeyMapKernel(context) {
    OP_REQUIRES_OK(context, ReadEvict(context, &spec_));
    OP_REQUIRES_OK(context, context->GetAttr("unseen_for", &unseen_for_));
  }

  absl::Status RunOn(KeyMap& map, OpKernelContext* context) override {
    Words keys, rows;
    TF_RETURN_IF_ERROR(ToWords("keys", context->input(1), &keys));
    const std::vector<int64_t> freed = map.Remove(keys, unseen_for_);
    TF_RETURN_IF_ERROR(Output(context, 0, {static_cast<int64_t>(freed.size())}, &rows));
    std::copy(freed.begin(), freed.end(), rows.data);
    return absl::OkStatus();
  }

 private:
  int64_t unseen_for_;
};

// Serves ResourceReplaceRows, and KeyMapReplace, whose first variable is a map.
class Replace : public DeviceKernel {
 public:
  explicit Replace(OpKernelConstruction* context)
      : DeviceKernel(context), has_map_(type_string() == "KeyMapReplace") {
    OP_REQUIRES_OK(context, context->GetAttr("N", &tables_));
    if (has_map_) OP_REQUIRES_OK(context, ReadSizes(context, &spec_));
    OP_REQUIRES(context, num_inputs() == 2 * tables_ + (has_map_ ? 4 : 1),
                absl::InvalidArgumentError("values must have a tensor for each of tables."));
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    const int count = has_map_ + tables_;
    LockedVariables variables(/*names=*/"", /*exclusive=*/true);
    TF_RETURN_IF_ERROR(variables.Lock(context, count));
    Words rows;
    TF_RETURN_IF_ERROR(ToWords("rows", context->input(count), &rows));
    const auto values_for = [&](int i) -> const Tensor& {
      return context->input(num_inputs() - count + i);
    };
    for (int i = has_map_; i < count; ++i) {
      TF_RETURN_IF_ERROR(CheckFits(variables[i], rows, values_for(i)));
      TF_RETURN_IF_ERROR(device.Unshare(&variables[i]));
    }
    if (has_map_) {
      KeyMap map;
      Words keys, scores;
      TF_RETURN_IF_ERROR(Open(spec_, variables[0], /*writes=*/true, device, &map));
      TF_RETURN_IF_ERROR(ToWords("keys", context->input(count + 1), &keys));
      TF_RETURN_IF_ERROR(ToWords("scores", context->input(count + 2), &scores));
      TF_RETURN_IF_ERROR(ToAbsl(map.Place(rows, keys, scores, /*in_waiting_list=*/false)));
    }
    for (int i = has_map_; i < count && rows.count > 0; ++i) {
      const int64_t bytes = values_for(i).TotalBytes() / rows.count;
      const char* const from = static_cast<const char*>(values_for(i).data());
      char* const to = static_cast<char*>(variables[i].data());
      for (int64_t j = 0; j < rows.count; ++j) {
        std::copy_n(from + j * bytes, bytes, to + rows[j] * bytes);
      }
    }
    return absl::OkStatus();
  }

 private:
  static absl::Status CheckFits(const Tensor& table, Words rows, const Tensor& values) {
    TF_RETURN_IF_ERROR(CheckDType("A table", table.dtype(), values.dtype()));
    Shape shape = ToShape(table.shape());
    if (shape.empty()) return absl::InvalidArgumentError("A table is a scalar, and has no rows.");
    const Region all = ListOfIds(rows.count, std::exchange(shape[0], rows.count));
    TF_RETURN_IF_ERROR(CheckShape("values", values, shape, "those rows"));
    return ToAbsl(cpu::CheckIds(all, {rows.data, DType::kInt64}));
  }

  const bool has_map_;
  int tables_;
  cpu::KeyMapSpec spec_;
};

REGISTER_KERNEL_BUILDER(Name("KeyMapFind").Device(tensorflow::DEVICE_CPU), Find);
REGISTER_KERNEL_BUILDER(Name("KeyMapAdmit").Device(tensorflow::DEVICE_CPU), Admit);
REGISTER_KERNEL_BUILDER(Name("KeyMapTakeRenewed").Device(tensorflow::DEVICE_CPU), TakeRenewed);
REGISTER_KERNEL_BUILDER(Name("KeyMapPlace").Device(tensorflow::DEVICE_CPU), Place);
REGISTER_KERNEL_BUILDER(Name("KeyMapReplace").Device(tensorflow::DEVICE_CPU), Replace);
REGISTER_KERNEL_BUILDER(Name("KeyMapRemove").Device(tensorflow::DEVICE_CPU), Remove);
REGISTER_KERNEL_BUILDER(Name("ResourceReplaceRows").Device(tensorflow::DEVICE_CPU), Replace);

}  // namespace
}  // namespace tso
