// The least that torch needs of a device. Any other operator runs on the CPU, after a check that
// no argument was there already.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

using at::IntArrayRef;
using at::Tensor;
template <class T> using Maybe = std::optional<T>;

constexpr auto kType = at::DeviceType::PrivateUse1;
const at::Device kDevice(kType, 0);
const at::DispatchKeySet kKeys(at::DispatchKey::PrivateUse1);

struct HostAllocator final : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* memory = bytes ? std::aligned_alloc(64, (bytes / 64 + 1) * 64) : nullptr;
    return {memory, memory, std::free, kDevice};
  }
  at::DeleterFnPtr raw_deleter() const override { return std::free; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(at::DeviceIndex) const override { return true; }
};

// There is one device, with one stream, on which all work is done at once.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return kType; }
  at::DeviceIndex deviceCount() const noexcept override { return 1; }
  at::Device getDevice() const override { return kDevice; }
  at::Device exchangeDevice(at::Device) const override { return kDevice; }
  void setDevice(at::Device) const override {}
  void uncheckedSetDevice(at::Device) const noexcept override {}
  at::Stream getStream(at::Device) const noexcept override { return stream(); }
  at::Stream getDefaultStream(at::Device) const override { return stream(); }
  at::Stream exchangeStream(at::Stream) const noexcept override { return stream(); }
  void record(void**, const at::Stream&, const at::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const at::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  static at::Stream stream() { return at::Stream(at::Stream::DEFAULT, kDevice); }
};

const bool registered = [] {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  return true;
}();

at::ScalarType allowed(Maybe<at::ScalarType> asked) {
  auto dtype = c10::dtype_or_default(asked);
  TORCH_CHECK_TYPE(dtype != at::kDouble || !std::getenv("NO_FLOAT64"), "This device has no float64");
  return dtype;
}

Tensor empty(IntArrayRef shape, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device>,
             Maybe<bool>, Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, &allocator, kKeys, allowed(dtype), format);
}

Tensor empty_strided(IntArrayRef shape, IntArrayRef strides, Maybe<at::ScalarType> dtype,
                     Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &allocator, kKeys, allowed(dtype));
}

Tensor as_cpu(const Tensor& tensor, void* memory) {
  auto options = at::TensorOptions(tensor.scalar_type());
  return tensor.is_cpu() ? tensor : at::from_blob(memory, tensor.sizes(), tensor.strides(), options);
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) {
    as_cpu(to, to.data_ptr()).copy_(as_cpu(from, const_cast<void*>(from.const_data_ptr())));
  }
  return to;
}

const Tensor& grow(const Tensor& tensor, IntArrayRef shape, Maybe<at::MemoryFormat>) {
  if (tensor.sizes() == shape) return tensor;
  auto* storage = tensor.storage().unsafeGetStorageImpl();
  size_t bytes = (tensor.storage_offset() + c10::multiply_integers(shape)) * tensor.itemsize();
  if (bytes > storage->nbytes()) {
    auto larger = allocator.allocate(bytes);
    if (storage->nbytes()) std::memcpy(larger.get(), storage->data(), storage->nbytes());
    storage->set_data_ptr_noswap(std::move(larger));
    storage->set_nbytes(bytes);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, grow(to, from.sizes(), {}), false);
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef shape,
                    IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  strides.data() ? impl->set_sizes_and_strides(shape, strides) : impl->set_sizes_contiguous(shape);
  return tensor;
}

void refuse_cpu(const Tensor& tensor, const std::string& name) {
  TORCH_CHECK(!tensor.defined() || !tensor.is_cpu(),
              "Expected all tensors to be on the same device, but ", name, " got one on the CPU");
}

Tensor down(const Tensor& tensor) {
  refuse_cpu(tensor, "a convolution");
  return tensor.defined() ? tensor.cpu() : tensor;
}

Tensor up(const Tensor& tensor) { return tensor.defined() ? tensor.to(kDevice) : tensor; }

Tensor convolve(const Tensor& x, const Tensor& weight, const Maybe<Tensor>& bias, IntArrayRef stride,
                IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef extra,
                int64_t groups) {
  return up(at::convolution(down(x), down(weight), down(bias.value_or(Tensor())), stride, padding,
                            dilation, transposed, extra, groups));
}

std::tuple<Tensor, Tensor, Tensor> convolve_backward(
    const Tensor& gradient, const Tensor& x, const Tensor& weight, IntArrayRef stride,
    IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef extra, int64_t groups,
    std::array<bool, 3> wanted) {
  auto [for_x, for_weight, for_bias] =
      at::convolution_backward(down(gradient), down(x), down(weight), {}, stride, padding, dilation,
                               transposed, extra, groups, wanted);
  return {up(for_x), up(for_weight), up(for_bias)};
}

// As on CUDA, a number in a CPU tensor may be read, and indices may be anywhere.
void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  auto arguments = torch::jit::last(stack, parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    bool is_written = parameters[i].alias_info() && parameters[i].alias_info()->isWrite();
    if (arguments[i].isTensor()) {
      const auto& tensor = arguments[i].toTensor();
      if (tensor.defined() && (tensor.dim() || is_written)) refuse_cpu(tensor, op.schema().name());
    } else if (arguments[i].isTensorList()) {
      for (const auto& tensor : arguments[i].toTensorVector()) refuse_cpu(tensor, op.schema().name());
    }
  }
  at::native::cpu_fallback(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", grow);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("convolution_overrideable", convolve);
  library.impl("convolution_backward_overrideable", convolve_backward);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>());
}
