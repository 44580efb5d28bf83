// Modules: trees of named parameters, buffers and children.
//
//   struct Mlp : nn::Layer<Mlp> {
//     nn::Linear& up = add("up", nn::Linear(64, 256));
//     nn::Linear& down = add("down", nn::Linear(256, 64));
//     Tensor forward(const Tensor& x) { return down(gelu(up(x))); }
//   };
//
// A module owns what it registers, at a fixed address, and members are references to that. So modules can be
// moved, and cannot be copied.
#pragma once

#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cairn/autograd/modes.h"
#include "cairn/autograd/parameter_shard.h"
#include "cairn/tensor/observer.h"

namespace cairn::nn {

/// Values with their dotted paths, such as "transformer.h.0.ln_1.weight", in order of registration.
template <class T>
using Named = std::vector<std::pair<std::string, T>>;

/// "a" and "b" give "a.b". Either may be empty.
std::string join_path(const std::string& path, const std::string& name);

/// Values by their dotted paths.
using StateDict = std::map<std::string, Tensor>;

struct LoadOptions {
  bool strict = true;  ///< Whether a missing or an unexpected name is an error.
};
struct LoadResult {
  std::vector<std::string> missing, unexpected;
};

/// While one is open, `Linear`, `Embedding` and other users of an `Initializer` defer creating their weights
/// until they are needed. So a model can be built, then sharded or loaded, without ever being fully resident.
/// The values, and the default generator's state, are those of an ordinary build.
class DeferInit : public Override<bool> {
 public:
  [[nodiscard]] DeferInit();
};

/// Makes a floating tensor of the given shape, on the CPU, drawing only from `options.generator`.
using Initializer = std::function<Tensor(const Shape& shape, const TensorOptions& options)>;

/// What `add_parameter` returns. Bind it to a `Parameter&`: a `Tensor` member would keep the initial value and
/// never train, so that conversion is deleted.
struct RegisteredParameter : Parameter {
  operator Tensor() const = delete;
};

/// What `add_buffer` returns. Bind it to a `Tensor&`: a `Tensor` member would be a copy that is never saved,
/// loaded or converted, so that conversion is deleted.
class RegisteredBuffer {
 public:
  explicit RegisteredBuffer(Tensor& buffer) : buffer_(buffer) {}
  operator Tensor&() const { return buffer_; }
  operator Tensor() const = delete;

 private:
  Tensor& buffer_;
};

/// A tree of named parameters, buffers and children. To write one that can be called, derive from `Layer`.
class Module {
 public:
  Module() = default;
  Module(Module&&) = default;
  Module& operator=(Module&&) = delete;
  virtual ~Module() = default;

  /// These cover the entire tree. A tied parameter appears once, under its first name; absent ones not at all.
  Named<Parameter> named_parameters() const;
  Parameters parameters() const;
  Named<Tensor> named_buffers() const;
  /// Every name of every parameter that is present: a tied one appears under each.
  Named<Parameter> all_parameters() const;
  /// Replaces each buffer that is defined by `change(name, value)`.
  void update_buffers(const std::function<Tensor(const std::string&, const Tensor&)>& change);
  /// This module, under the name "", and all below it, parents first.
  Named<Module*> named_modules();
  Named<Module*> named_children();

  bool training() const { return training_; }
  void train(bool training = true);
  void eval() { train(false); }
  /// Freezes or unfreezes every parameter.
  void requires_grad_(bool required = true);
  void zero_grad();

  /// A dtype applies to parameters and floating buffers. Ties and optimizers' handles stay valid.
  void to(Device device, std::optional<DType> dtype = {}) { convert(device, dtype); }
  void to(DType dtype) { convert({}, dtype); }

  /// The current values of all parameters, tied ones under each name, and of persistent buffers. It copies
  /// nothing, and later training does not change it. It gathers a sharded model on every rank.
  StateDict state_dict() const;
  /// The part of that which is not a parameter.
  StateDict persistent_buffers() const;
  /// Converts each value to its slot's dtype and device. One name of a tied parameter is enough. All is checked
  /// first, so an error leaves the module as it was.
  LoadResult load_state_dict(const StateDict& state, const LoadOptions& options = {});

  /// The class name, and the settings that a summary shows after it.
  std::string type_name() const;
  virtual std::string settings() const { return {}; }
  /// The tree, with parameter counts. A run of equal list entries is shown once.
  std::string summary() const;

  /// Opens a scope around every call of this module. Checkpointing attaches itself this way. A later factory
  /// with the same key replaces this one, and a null factory removes it. The scope opens inside those set
  /// earlier, or else `outside` them. A summary shows each key that does not start with a dot.
  using ScopeFactory = std::function<std::unique_ptr<Scope>()>;
  void set_call_scope(const std::string& key, ScopeFactory factory, bool outside = false);
  bool has_call_scope(const std::string& key) const;
  /// Whether the module has an `operator()` to open such scopes. A `ModuleList` does not.
  virtual bool is_callable() const { return false; }
  /// For `fully_shard`: from now on, adding a parameter, a buffer or a child here or below is an error.
  void seal();

 protected:
  /// Moves a child into this module, and returns it at its final address. A name has no dot, and is used once.
  template <std::derived_from<Module> M>
  M& add(const std::string& name, M child) {
    return static_cast<M&>(add_child(name, std::make_unique<M>(std::move(child))));
  }
  Module& add_child(const std::string& name, std::unique_ptr<Module> child);
  /// An undefined value registers an absent parameter.
  RegisteredParameter& add_parameter(const std::string& name, Tensor value);
  /// The same, but under `DeferInit` the value is made later, so `init` must capture by value.
  RegisteredParameter& add_parameter(const std::string& name, const Shape& shape, const Initializer& init);
  /// Registers a parameter that exists already, which ties it to its other owners.
  template <std::same_as<Parameter> P>
  RegisteredParameter& add_parameter(const std::string& name, P shared) {
    check_name(name);
    auto parameter = std::make_unique<RegisteredParameter>(RegisteredParameter{std::move(shared)});
    return *parameters_.emplace_back(name, std::move(parameter)).second;
  }
  /// State that is not trained. Update it by assigning to the reference.
  RegisteredBuffer add_buffer(const std::string& name, Tensor value, bool persistent = true);

  /// The open scopes of one call.
  class Call : public Scope {
   public:
    explicit Call(const Module& module);
    ~Call() override;

   private:
    Call() = default;

    std::vector<std::unique_ptr<Scope>> scopes_;
    std::optional<Observed> observed_;
  };

 private:
  struct Buffer {
    /// Stores a value with no graph, which counts as a parameter in the memory statistics.
    void set(Tensor next);

    Tensor value;
    bool persistent;
  };

  void check_name(const std::string& name) const;
  void convert(std::optional<Device> device, std::optional<DType> dtype);
  std::string describe(const std::string& line_start) const;
  /// Calls `visitor(path, module)` on this module and all below it, parents first.
  template <class Self, class Visitor>
  static void walk(Self& self, const std::string& path, const Visitor& visitor);
  /// Undefined ones too.
  Named<Buffer*> all_buffers() const;

  Named<std::unique_ptr<RegisteredParameter>> parameters_;
  Named<std::unique_ptr<Buffer>> buffers_;
  Named<std::unique_ptr<Module>> children_;
  Named<ScopeFactory> call_scopes_;
  bool training_ = true, sealed_ = false;
};

/// A module that can be called. `Self` defines `forward`, with any signature. Call the module, not its
/// `forward`, or it will not be checkpointed.
template <class Self>
class Layer : public Module {
 public:
  template <class... Args>
  decltype(auto) operator()(Args&&... args) {
    const Call call(*this);
    return static_cast<Self&>(*this).forward(std::forward<Args>(args)...);
  }
  bool is_callable() const final { return true; }
};

std::ostream& operator<<(std::ostream& out, const Module& module);

}  // namespace cairn::nn
