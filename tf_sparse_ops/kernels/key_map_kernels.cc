// The kernels of a key map. They run on the CPU, wherever its table is.
#include "tf_sparse_ops/cpu/key_map.h"
#include "tf_sparse_ops/kernels/slice_kernel.h"
#include "tf_sparse_ops/kernels/variables.h"

namespace tso {
namespace {

using cpu::KeyMap;
using cpu::Words;

absl::Status ToWords(std::string_view name, const Tensor& tensor, Words* words) {
  Array array;
  TF_RETURN_IF_ERROR(ToArray(name, tensor, &array));
  return ToAbsl(Words::Of(name, array, words));
}

absl::Status Output(OpKernelContext* context, int index, const tensorflow::TensorShape& shape,
                    Words* words) {
  Tensor* output;
  TF_RETURN_IF_ERROR(context->allocate_output(index, shape, &output));
  *words = {static_cast<int64_t*>(output->data()), output->NumElements()};
  return absl::OkStatus();
}

class KeyMapKernel : public DeviceKernel {
 public:
  explicit KeyMapKernel(OpKernelConstruction* context, bool writes = true)
      : DeviceKernel(context), writes_(writes) {
    OP_REQUIRES_OK(context, context->GetAttr("capacity", &spec_.capacity));
    OP_REQUIRES_OK(context, context->GetAttr("waiting", &spec_.waiting));
  }

  absl::Status Run(OpKernelContext* context, Device& device) final {
    LockedVariables variables("key_map", /*exclusive=*/writes_);
    TF_RETURN_IF_ERROR(variables.Lock(context, 1));
    Words state;
    TF_RETURN_IF_ERROR(CheckDType("key_map", variables[0].dtype(), tensorflow::DT_INT64));
    if (writes_) TF_RETURN_IF_ERROR(device.Unshare(&variables[0]));
    TF_RETURN_IF_ERROR(ToWords("key_map", variables[0], &state));
    KeyMap map;
    TF_RETURN_IF_ERROR(ToAbsl(map.Open(spec_, state)));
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
    std::string evict;
    bool hold;
    OP_REQUIRES_OK(context, context->GetAttr("min_count", &spec_.min_count));
    OP_REQUIRES_OK(context, context->GetAttr("evict", &evict));
    OP_REQUIRES_OK(context, context->GetAttr("hold", &hold));
    OP_REQUIRES_OK(context, context->GetAttr("grace", &spec_.grace));
    spec_.evict = FindWord("none lru lfu", evict);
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

REGISTER_KERNEL_BUILDER(Name("KeyMapFind").Device(tensorflow::DEVICE_CPU), Find);
REGISTER_KERNEL_BUILDER(Name("KeyMapAdmit").Device(tensorflow::DEVICE_CPU), Admit);
REGISTER_KERNEL_BUILDER(Name("KeyMapTakeRenewed").Device(tensorflow::DEVICE_CPU), TakeRenewed);
REGISTER_KERNEL_BUILDER(Name("KeyMapPlace").Device(tensorflow::DEVICE_CPU), Place);

}  // namespace
}  // namespace tso
