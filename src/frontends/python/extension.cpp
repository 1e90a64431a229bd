// The module `fulmen._engine`. python/fulmen/_engine.pyi lists what it has.
#include <dlfcn.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <fulmen/core/messages.h>
#include <fulmen/core/version.h>

#include "base/core/fingerprint.h"
#include "distributed/launch/rerun.h"
#include "frontends/python/bind_context.h"
#include "frontends/python/fused_view.h"
#include "train/checkpoint/base_weights.h"
#include "train/checkpoint/module_state.h"
#include "train/runs/remote_store.h"

namespace fulmen::python {
namespace {

/// `options` are as a config gives them: text, and lists and dictionaries of it.
Trainer make_trainer(const Value& options) {
  TrainerOptions parsed;
  detail::apply_options(detail::bind_trainer(parsed).members, options, "Trainer: ");
  return Trainer(std::move(parsed));
}

std::vector<std::string> trainer_option_names() {
  TrainerOptions options;
  std::vector<std::string> names;
  std::ranges::transform(detail::bind_trainer(options).members, std::back_inserter(names),
                         &detail::Binding::name);
  return names;
}

SharedLogger& logger_of(const BuiltIn& built_in) {
  return dynamic_cast<SharedLogger&>(*std::get<std::shared_ptr<Logger>>(built_in.plugin));
}

void bind_built_in(py::module_& module) {
  py::class_<BuiltIn>(module, "BuiltIn")
      .def(py::init<const std::string&, const Value&>())
      .def("state",
           [](const BuiltIn& self) {
             return std::visit([](const auto& made) { return made->save_state(); }, self.plugin);
           })
      .def("log_metrics",
           [](const BuiltIn& self, const Value& metrics, std::int64_t step) {
             logger_of(self).log_metrics(from_value<Metrics>(metrics), step);
           })
      .def("log_hyperparams",
           [](const BuiltIn& self, const Value& values) { logger_of(self).log_hyperparams(values); })
      .def("append_to", [](const BuiltIn& self,
                           const std::filesystem::path& folder) { logger_of(self).append_to(folder); })
      .def("drop_waiting_rows", [](const BuiltIn& self) { logger_of(self).drop_waiting_rows(); });
}

/// Puts back the frozen weights that a checkpoint has left out, from the model's `weights`.
Value with_base(Value checkpoint, const Value& weights) {
  const Value left_out = checkpoint.at("fulmen").at("left_out");
  const std::string faults = detail::put_back(checkpoint, left_out, detail::flatten_tensors(weights));
  if (!faults.empty()) throw Error(faults, "; build the model on the weights that its fit started from");
  return checkpoint;
}

void bind_call(py::module_& module) {
  using Path = std::filesystem::path;
  py::class_<Call> call(module, "Call");
  bind_context(call);
  call.def(py::init())
      .def("fit",
           [](Call& self, Trainer& trainer, const py::object& sides, const Path& from) {
             const bool was_asked_to_stop =
                 self.fit(trainer, sides, from).stop_reason == StopReason::should_stop;
             // Set here, as a signal that has ended the fit raises its exception as soon as Python runs.
             sides.attr("was_asked_to_stop") = was_asked_to_stop;
           })
      .def("evaluate", [](Call& self, Trainer& trainer, const py::object& sides, const std::string& stage,
                          const Path& from) { return to_value(self.evaluate(trainer, sides, stage, from)); })
      .def("save_checkpoint", &Call::save_checkpoint)
      .def("lr_find",
           [](Call& self, const Trainer& trainer, const py::object& sides, double min_lr, double max_lr,
              std::int64_t steps, std::optional<double> threshold) {
             const auto found = self.lr_find(trainer, sides,
                                             {.early_stop_threshold = threshold,
                                              .max_lr = max_lr,
                                              .min_lr = min_lr,
                                              .num_training = steps});
             return std::tuple(found.rates, found.losses);
           })
      .def("scale_batch_size", [](Call& self, const Trainer& trainer, const py::object& sides,
                                  const py::function& resize, const py::function& has_more_data, bool bisect,
                                  std::int64_t first, std::int64_t most, std::int64_t steps) {
        return self.scale_batch_size(
            trainer, sides, resize, has_more_data,
            {.bisect = bisect, .init_val = first, .max_val = most, .steps_per_trial = steps});
      });
}

void bind_all(py::module_& module) {
  join_interpreter(module);
  py::enum_<Reduce>(module, "Reduce")
      .value("mean", Reduce::mean)
      .value("sum", Reduce::sum)
      .value("min", Reduce::min)
      .value("max", Reduce::max);
  py::class_<Trainer> trainer(module, "Trainer");
  trainer.def(py::init(&make_trainer));
  bind_collectives<Trainer>(trainer, [](Trainer& self) -> Collectives& { return self; });
  bind_built_in(module);
  bind_call(module);

  module.def("version", [] { return std::string(version()); })
      .def("trainer_option_names", trainer_option_names)
      .def("fingerprint", detail::fingerprint_of_tensors)
      .def("with_base", with_base)
      .def("info", rank_zero_info)
      .def("warn", rank_zero_warn)
      .def("try_fused_adam", try_fused_adam)
      .def("try_fused_sgd", try_fused_sgd)
      .def("given_ranks", [] {
        const auto& place = detail::origin().place;
        return place ? std::optional(std::pair(place->rank, place->local_rank)) : std::nullopt;
      });
  module.def("load_object_store", [](const std::filesystem::path& file) {
    void* const library = dlopen(file.c_str(), RTLD_NOW);
    void* const opener = library == nullptr ? nullptr : dlsym(library, "store_opener_for_fulmen");
    if (opener == nullptr) throw Error(dlerror());  // NOLINT(concurrency-mt-unsafe): each thread has its own
    detail::open_remote_store = **static_cast<decltype(detail::open_remote_store)* const*>(opener);
  });
}

}  // namespace
}  // namespace fulmen::python

PYBIND11_MODULE(_engine, module) {
  fulmen::python::bind_all(module);
}
