// The tree of a module: registering, walking, converting and calling.
#include "cairn/nn/module.h"

#include <algorithm>
#include <set>

namespace cairn::nn {
namespace {

template <class List>
auto find_name(List& list, const std::string& name) {
  return std::find_if(list.begin(), list.end(), [&](const auto& entry) { return entry.first == name; });
}

struct InitState {
  bool is_deferred = false;
};

/// Takes from the default generator as many keys as `init` takes for an empty tensor.
DeferredValue defer(const Shape& shape, const Initializer& init) {
  const RandomKey first = default_generator().state();
  const DType dtype = init(shape.empty() ? shape : shape.with(0, 0), {}).dtype();
  const uint64_t reserved = default_generator().state().offset - first.offset;
  const auto make = [=](RandomKey key) {
    const Override<Modes> bare(modes(), {});
    Generator generator;
    generator.set_state(key);
    Tensor value = init(shape, {.generator = &generator});
    if (generator.state().offset - key.offset > reserved) {
      // It rejects and draws again, and has run into the next parameter's keys. Nothing reaches these.
      generator.set_state({key.seed, (key.offset + 1) << 32});
      value = init(shape, {.generator = &generator});
    }
    return value.array();
  };
  return {shape, dtype, first, make};
}

}  // namespace

std::string join_path(const std::string& path, const std::string& name) {
  return path.empty() || name.empty() ? path + name : path + "." + name;
}

DeferInit::DeferInit() : Override(get_thread_state<InitState>().is_deferred, true) {}

template <class Self, class Visitor>
void Module::walk(Self& self, const std::string& path, const Visitor& visitor) {
  visitor(path, self);
  for (const auto& [name, child] : self.children_) walk<Self>(*child, join_path(path, name), visitor);
}

Named<Parameter> Module::all_parameters() const {
  Named<Parameter> result;
  walk(*this, "", [&](const std::string& path, const Module& module) {
    for (const auto& [name, parameter] : module.parameters_) {
      if (parameter->defined()) result.emplace_back(join_path(path, name), *parameter);
    }
  });
  return result;
}

void Module::Buffer::set(Tensor next) {
  value = std::move(next);  // First, since the old value may share its memory.
  if (value.defined()) value = Tensor(std::move(value).take_array().writable(MemoryCategory::parameters));
}

Named<Module::Buffer*> Module::all_buffers() const {
  Named<Buffer*> result;
  walk(*this, "", [&](const std::string& path, const Module& module) {
    for (const auto& [name, buffer] : module.buffers_) result.emplace_back(join_path(path, name), buffer.get());
  });
  return result;
}

Named<Parameter> Module::named_parameters() const {
  Named<Parameter> result;
  std::set<const void*> seen;
  for (auto& entry : all_parameters()) {
    if (seen.insert(entry.second.id()).second) result.push_back(std::move(entry));
  }
  return result;
}

Parameters Module::parameters() const {
  Parameters result;
  for (auto& entry : named_parameters()) result.push_back(std::move(entry.second));
  return result;
}

Named<Tensor> Module::named_buffers() const {
  Named<Tensor> result;
  for (const auto& [name, buffer] : all_buffers()) {
    if (buffer->value.defined()) result.emplace_back(name, buffer->value);
  }
  return result;
}

Named<Module*> Module::named_modules() {
  Named<Module*> result;
  walk(*this, "", [&](const std::string& path, Module& module) { result.emplace_back(path, &module); });
  return result;
}

Named<Module*> Module::named_children() {
  Named<Module*> result;
  for (const auto& [name, child] : children_) result.emplace_back(name, child.get());
  return result;
}

void Module::train(bool training) {
  walk(*this, "", [&](const std::string& /*path*/, Module& module) { module.training_ = training; });
}

void Module::requires_grad_(bool required) {
  for (const Parameter& parameter : parameters()) parameter.requires_grad_(required);
}

void Module::zero_grad() {
  for (const Parameter& parameter : parameters()) parameter.zero_grad();
}

void Module::convert(std::optional<Device> device, std::optional<DType> dtype) {
  if (dtype) check(is_floating(*dtype), "to: a module's dtype must be floating, not {}", *dtype);
  // A parameter with a placement rejects any conversion, which must happen before anything has changed.
  Parameters all = parameters();
  std::stable_partition(all.begin(), all.end(),
                        [](const Parameter& each) { return ParameterShard(each).placement() != nullptr; });
  for (const Parameter& parameter : all)
    parameter.to(device.value_or(parameter.device()), dtype.value_or(parameter.dtype()));
  update_buffers([&](const std::string& /*name*/, const Tensor& value) {
    const Tensor moved = value.detach().to(device.value_or(value.device()));
    return dtype && is_floating(value.dtype()) ? moved.to(*dtype) : moved;
  });
}

void Module::update_buffers(const std::function<Tensor(const std::string&, const Tensor&)>& change) {
  for (const auto& [name, buffer] : all_buffers()) {
    if (buffer->value.defined()) buffer->set(change(name, buffer->value));
  }
}

void Module::set_call_scope(const std::string& key, ScopeFactory factory, bool outside) {
  if (const auto old = find_name(call_scopes_, key); old != call_scopes_.end()) call_scopes_.erase(old);
  if (!factory) return;
  check(is_callable(), "set_call_scope: {} is never called; derive it from nn::Layer", type_name());
  call_scopes_.emplace(outside ? call_scopes_.begin() : call_scopes_.end(), key, std::move(factory));
}

bool Module::has_call_scope(const std::string& key) const {
  return find_name(call_scopes_, key) != call_scopes_.end();
}

void Module::seal() {
  walk(*this, "", [](const std::string& /*path*/, Module& module) { module.sealed_ = true; });
}

void Module::check_name(const std::string& name) const {
  check(!sealed_,
        "{}: cannot add \"{}\" to a sharded model, since each rank would train a copy of its own; add adapters "
        "and layers before fully_shard",
        type_name(), name);
  check(!name.empty() && name.find('.') == std::string::npos,
        "{}: the name \"{}\" must not be empty or contain a dot", type_name(), name);
  const auto is_in = [&](const auto& list) { return find_name(list, name) != list.end(); };
  check(!is_in(parameters_) && !is_in(buffers_) && !is_in(children_), "{}: the name \"{}\" is taken",
        type_name(), name);
}

Module& Module::add_child(const std::string& name, std::unique_ptr<Module> child) {
  check_name(name);
  check(child != nullptr, "add_child: the module for \"{}\" is null", name);
  return *children_.emplace_back(name, std::move(child)).second;
}

RegisteredParameter& Module::add_parameter(const std::string& name, Tensor value) {
  return add_parameter(name, value.defined() ? Parameter(std::move(value)) : Parameter());
}

RegisteredParameter& Module::add_parameter(const std::string& name, const Shape& shape,
                                           const Initializer& init) {
  if (get_thread_state<InitState>().is_deferred) return add_parameter(name, Parameter(defer(shape, init)));
  return add_parameter(name, init(shape, {}));
}

RegisteredBuffer Module::add_buffer(const std::string& name, Tensor value, bool persistent) {
  check_name(name);
  auto buffer = std::make_unique<Buffer>(Buffer{{}, persistent});
  buffer->set(std::move(value));
  return RegisteredBuffer(buffers_.emplace_back(name, std::move(buffer)).second->value);
}

// Delegating makes the destructor run if a factory throws, so the scopes opened so far still end in order.
Module::Call::Call(const Module& module) : Call() {
  for (const auto& scope : module.call_scopes_) {
    if (std::unique_ptr<Scope> open = scope.second()) scopes_.push_back(std::move(open));
  }
  if (Observer::any()) observed_.emplace(Activity{Activity::Kind::module, module.type_name(), &module});
}

Module::Call::~Call() {
  observed_.reset();
  while (!scopes_.empty()) scopes_.pop_back();
}

}  // namespace cairn::nn
