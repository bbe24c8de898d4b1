// The kernels of a key map, and the one that hashes rows. They run on the CPU, wherever a table is.
#include "tf_sparse_ops/cpu/key_map.h"
#include "tf_sparse_ops/cpu/row_hashes.h"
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

absl::Status ReadSizes(OpKernelConstruction* context, cpu::KeyMapSpec* spec) {
  TF_RETURN_IF_ERROR(context->GetAttr("capacity", &spec->capacity));
  return context->GetAttr("waiting", &spec->waiting);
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

class Replace : public DeviceKernel {
 public:
  explicit Replace(OpKernelConstruction* context) : DeviceKernel(context) {
    OP_REQUIRES_OK(context, ReadSizes(context, &spec_));
  }

  absl::Status Run(OpKernelContext* context, Device& device) override {
    LockedVariables variables("key_map table", /*exclusive=*/true);
    TF_RETURN_IF_ERROR(variables.Lock(context, 2));
    KeyMap map;
    TF_RETURN_IF_ERROR(Open(spec_, variables[0], /*writes=*/true, device, &map));
    Words rows, keys, scores;
    TF_RETURN_IF_ERROR(ToWords("rows", context->input(2), &rows));
    TF_RETURN_IF_ERROR(ToWords("keys", context->input(3), &keys));
    TF_RETURN_IF_ERROR(ToWords("scores", context->input(4), &scores));
    Tensor& table = variables[1];
    const Tensor& values = context->input(5);
    const int64_t width = table.dims() == 2 ? table.dim_size(1) : 1;
    TF_RETURN_IF_ERROR(CheckDType("table", table.dtype(), values.dtype()));
    TF_RETURN_IF_ERROR(CheckShape("table", table, {spec_.capacity, width}, "one of that capacity"));
    TF_RETURN_IF_ERROR(CheckShape("values", values, {rows.count, width}, "those rows"));
    TF_RETURN_IF_ERROR(device.Unshare(&table));
    TF_RETURN_IF_ERROR(ToAbsl(map.Place(rows, keys, scores, /*in_waiting_list=*/false)));
    const int64_t bytes = width * tensorflow::DataTypeSize(table.dtype());
    for (int64_t i = 0; i < rows.count; ++i) {
      std::copy_n(static_cast<const char*>(values.data()) + i * bytes, bytes,
                  static_cast<char*>(table.data()) + rows[i] * bytes);
    }
    return absl::OkStatus();
  }

 private:
  cpu::KeyMapSpec spec_;
};

class HashRows : public DeviceKernel {
 public:
  using DeviceKernel::DeviceKernel;

  absl::Status Run(OpKernelContext* context, Device&) override {
    const Tensor& values = context->input(0);
    const int size = tensorflow::DataTypeSize(values.dtype());
    if (size == 0 || !tensorflow::DataTypeCanUseMemcpy(values.dtype())) {
      return ToAbsl(InvalidArgument("Only numbers can be hashed, but input has dtype ",
                                    tensorflow::DataTypeString(values.dtype()), "."));
    }
    TF_RETURN_IF_ERROR(CheckShape("salt", context->input(1), {}, "a scalar"));
    cpu::HashJob job{values.data(), values.dims() ? values.dim_size(0) : 1};
    job.row_bytes = values.TotalBytes() / Max<int64_t>(job.rows, 1);
    job.word_bytes = Min(size, 4);
    job.salt = *static_cast<const int64_t*>(context->input(1).data());
    Words hashes, digest;
    TF_RETURN_IF_ERROR(Output(context, 0, {job.rows}, &hashes));
    TF_RETURN_IF_ERROR(Output(context, 1, {}, &digest));
    job.hashes = reinterpret_cast<uint64_t*>(hashes.data);
    digest[0] = cpu::HashRows(job, IntraOpThreads(context));
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("KeyMapFind").Device(tensorflow::DEVICE_CPU), Find);
REGISTER_KERNEL_BUILDER(Name("KeyMapAdmit").Device(tensorflow::DEVICE_CPU), Admit);
REGISTER_KERNEL_BUILDER(Name("KeyMapTakeRenewed").Device(tensorflow::DEVICE_CPU), TakeRenewed);
REGISTER_KERNEL_BUILDER(Name("KeyMapPlace").Device(tensorflow::DEVICE_CPU), Place);
REGISTER_KERNEL_BUILDER(Name("KeyMapReplace").Device(tensorflow::DEVICE_CPU), Replace);
REGISTER_KERNEL_BUILDER(Name("TensorHashRows").Device(tensorflow::DEVICE_CPU), HashRows);

}  // namespace
}  // namespace tso
