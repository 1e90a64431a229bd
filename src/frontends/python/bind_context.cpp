#include "frontends/python/bind_context.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "base/core/dicts.h"

namespace fulmen::python {
namespace {

Context& context_of(Call& call) {
  return call.host().context();
}

/// For a function that goes by the model's or the optimizers' tensors, which the running hook may have
/// changed.
Context& fresh_context_of(Call& call) {
  Context& ctx = context_of(call);
  call.host().refresh();
  return ctx;
}

template <auto Query>
auto query(Call& call) {
  return (context_of(call).*Query)();
}

void log(Call& call, const std::string& name, py::handle value, bool prog_bar, bool logger,
         std::optional<bool> on_step, std::optional<bool> on_epoch, Reduce reduce_fx, bool add_dataloader_idx,
         std::optional<std::int64_t> batch_size) {
  const LogOptions options{.add_dataloader_idx = add_dataloader_idx,
                           .batch_size = batch_size,
                           .logger = logger,
                           .on_epoch = on_epoch,
                           .on_step = on_step,
                           .prog_bar = prog_bar,
                           .reduce_fx = reduce_fx};
  Context& ctx = context_of(call);
  py::isinstance<py::float_>(value) ? ctx.log(name, value.cast<double>(), options)
                                    : ctx.log(name, value.cast<at::Tensor>(), options);
}

void step(Call& call, std::size_t optimizer, const py::object& closure) {
  Context& ctx = fresh_context_of(call);
  std::function<at::Tensor()> run_closure;
  if (!closure.is_none()) {
    run_closure = [&] {
      return with_python([&] { return closure().cast<std::optional<at::Tensor>>().value_or(at::Tensor()); });
    };
  }
  const EngineScope in_engine;
  ctx.step(ctx.optimizers()[optimizer], run_closure);
}

void bind_queries(py::class_<Call>& call) {
  call.def("is_running", [](Call& self) { return self.host().has_context(); })
      .def("current_epoch", query<&Context::current_epoch>)
      .def("global_step", query<&Context::global_step>)
      .def("batch_idx", query<&Context::batch_idx>)
      .def("batch_size", query<&Context::batch_size>)
      .def("batch_indices", query<&Context::batch_indices>)
      .def("dataloader_idx", query<&Context::dataloader_idx>)
      .def("num_batches", query<&Context::num_batches>)
      .def("num_evaluation_batches", query<&Context::num_evaluation_batches>)
      .def("estimated_stepping_batches", query<&Context::estimated_stepping_batches>)
      .def("accumulate_grad_batches", query<&Context::accumulate_grad_batches>)
      .def("sanity_checking", query<&Context::sanity_checking>)
      .def("log_dir", query<&Context::log_dir>)
      .def("device", query<&Context::device>)
      .def("callback_metrics", [](Call& self) { return to_value(context_of(self).callback_metrics()); })
      .def("progress_bar_metrics",
           [](Call& self) { return to_value(context_of(self).progress_bar_metrics()); })
      .def("batch", [](Call& self) { return *context_of(self).batch<PythonBatch>().object; })
      .def("exception", [](Call& self) { return exception_object(context_of(self).exception()); });
}

void bind_checkpoints(py::class_<Call>& call) {
  call.def("checkpoint", [](Call& self) { return context_of(self).checkpoint(); })
      .def("set_checkpoint",
           [](Call& self, Value whole) { context_of(self).checkpoint() = std::move(whole); })
      .def("checkpoint_entry",
           [](Call& self, const std::string& key) {
             return detail::lookup(context_of(self).checkpoint(), key);
           })
      .def("set_checkpoint_entry", [](Call& self, const std::string& key,
                                      Value entry) { context_of(self).checkpoint()[key] = std::move(entry); })
      .def("save_now", [](Call& self, const std::filesystem::path& path, bool weights_only) {
        Context& ctx = fresh_context_of(self);
        const EngineScope in_engine;
        ctx.save_checkpoint(path, {.weights_only = weights_only});
      });
}

void bind_steering(py::class_<Call>& call) {
  call.def("log", log)
      .def("set_loss_weight", [](Call& self, double weight) { context_of(self).set_loss_weight(weight); })
      .def("request_stop", [](Call& self) { context_of(self).request_stop("should_stop was set"); })
      .def("withdraw_stop", [](Call& self) { context_of(self).withdraw_stop(); })
      .def("set_accumulate_grad_batches",
           [](Call& self, std::int64_t count) { context_of(self).set_accumulate_grad_batches(count); })
      .def("to_device",
           [](Call& self, at::Tensor tensor) {
             context_of(self).to_device(tensor);
             return tensor;
           })
      .def("on_rank_zero",
           [](Call& self, const std::string& name, const py::function& work) {
             Context& ctx = fresh_context_of(self);
             const EngineScope in_engine;
             ctx.on_rank_zero(name, [&] { self.host().run([&] { work(); }); });
           })
      .def("backward",
           [](Call& self, const at::Tensor& loss, bool retain_graph) {
             Context& ctx = fresh_context_of(self);
             const EngineScope in_engine;
             ctx.backward(loss, {.retain_graph = retain_graph});
           })
      .def("clip_gradients",
           [](Call& self, std::size_t optimizer, double limit, bool by_value) {
             Context& ctx = fresh_context_of(self);
             const EngineScope in_engine;
             ctx.clip_gradients(ctx.optimizers()[optimizer], limit,
                                by_value ? ClipAlgorithm::value : ClipAlgorithm::norm);
           })
      .def("step", step);
}

}  // namespace

void bind_context(py::class_<Call>& call) {
  bind_collectives<Call>(call, [](Call& self) -> Collectives& { return context_of(self); });
  bind_queries(call);
  bind_checkpoints(call);
  bind_steering(call);
}

}  // namespace fulmen::python
